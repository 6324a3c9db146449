"""Durable file operations."""

import errno
import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS)


class CheckpointError(OSError):
    """A checkpoint could not be written or read."""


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
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def publish(temporary: Path, final: Path) -> str:
    """Sync a finished file, give it its final name for good, and return its checksum."""
    with ThreadPoolExecutor(1) as pool:
        checksum = pool.submit(sha256, temporary)  # while the disk is busy
        sync(temporary)
    os.replace(temporary, final)
    sync(final.parent)
    return checksum.result()
