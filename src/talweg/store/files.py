"""Durable file operations."""

import errno
import hashlib
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path

from talweg.store.progress import Job
from talweg.store.threads import side_by_side

_BLOCK = 2**20
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class CheckpointError(OSError):
    """Raised when a checkpoint could not be written or read.

    The causes include a full disk, a read-only folder, a bucket that does not answer, and a damaged
    file. A save that fails leaves the folder's checkpoints as they were. This is a subclass of
    `OSError`.

    Example:
        >>> import os
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> saver = talweg.checkpoints.ModelSaver("run")
        >>> candidate = saver.save_latest(model, step=1)
        >>> os.truncate(candidate.path, 100)
        >>> try:
        ...     saver.restore(model, candidate)
        ... except talweg.checkpoints.CheckpointError as error:
        ...     print("cannot be loaded" in str(error))
        True
    """


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to the disk, where the file system can."""
    if os.name == "nt" and path.is_dir():
        return  # Windows cannot open a folder
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:  # as shared drives answer
            raise
    finally:
        os.close(descriptor)


def sha256(path: Path) -> str:
    digest, job = hashlib.sha256(), Job(f"Checking {path.name}", path.stat().st_size)
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            digest.update(block)
            job.advance(len(block))
    return digest.hexdigest()


def publish(temporary: Path, final: Path) -> str:
    """Sync a finished file, give it its final name for good, and return its checksum."""
    calls: list[Callable[[], object]] = [partial(sha256, temporary), partial(sync, temporary)]
    checksum, _ = side_by_side(calls)
    os.replace(temporary, final)
    sync(final.parent)
    return str(checksum)
