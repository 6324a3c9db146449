"""A checkpoint folder on a file system; see `place.Place`."""

import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from talweg.store import files
from talweg.store.names import INDEX_NAME, UNFINISHED, new_token

LOCK_SECONDS = 60.0
"""How long to wait for a lock that a dead process may have left."""


class Disk:
    has_lock = True

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self.root = str(self._path)
        self._lock = FileLock(self._path / ".talweg-lock")
        self._is_lock_stale = False

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Disk, (self._path,)  # a copy has a lock of its own

    def locate(self, name: str) -> str:
        return str(self._path / name)

    def create(self) -> None:
        if not self._path.is_dir():
            self._path.mkdir(parents=True, exist_ok=True)
            files.sync(self._path.parent)

    @contextmanager
    def turn(self, to_write: bool) -> Iterator[None]:
        with ExitStack() as stack:
            if to_write:
                stack.enter_context(self._locked())
            elif (self._path / INDEX_NAME).exists() and not self._is_lock_stale:
                with suppress(OSError):  # a read-only folder can still be read
                    stack.enter_context(self._locked())
            yield

    def visit(self) -> AbstractContextManager[object]:
        return nullcontext()

    @contextmanager
    def _locked(self) -> Iterator[None]:
        while True:
            try:
                self._lock.acquire(timeout=LOCK_SECONDS)
                self._is_lock_stale = False
                break
            except Timeout:
                # The system's own lock ends with its process, so its holder is still at work.
                if self._has_soft_lock():
                    self._is_lock_stale = True  # so that reading waits only once
                    raise TimeoutError(
                        f"its lock has been held for {LOCK_SECONDS:g} s, and this file system "
                        "does not release a dead process's lock. If no other process is saving "
                        f"here, delete {self._lock.lock_file!r}"
                    ) from None
        try:
            yield
        finally:
            self._lock.release()

    def _has_soft_lock(self) -> bool:
        """Newer versions of filelock keep their class, and write their holder into the file."""
        with suppress(FileNotFoundError):
            return isinstance(self._lock, SoftFileLock) or os.path.getsize(self._lock.lock_file) > 0
        return False

    def names(self) -> list[str]:
        return os.listdir(self._path)

    def size(self, name: str) -> int:
        return (self._path / name).stat().st_size

    def stamp(self, name: str) -> object:
        status = (self._path / name).stat()
        return status.st_size, status.st_mtime_ns

    def read(self, name: str) -> bytes:
        return (self._path / name).read_bytes()

    def write(self, name: str, text: str) -> None:
        temporary = self._path / f"{UNFINISHED}{new_token()}.json"
        try:
            temporary.write_text(text, encoding="utf-8")
            files.publish(temporary, self._path / name)
        except OSError:
            temporary.unlink(missing_ok=True)
            raise

    def fetch(self, name: str) -> Path:
        return self._path / name

    def begin(self, token: str) -> Path:
        folder = self._path / f"{UNFINISHED}{token}"
        folder.mkdir(exist_ok=True)  # the workers of one save share it
        return folder

    def publish(self, written: Path) -> str:
        return files.publish(written, self._path / written.name)

    def remove(self, name: str) -> None:
        path = self._path / name
        if name.startswith(UNFINISHED) and path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
