"""A checkpoint folder in object storage, through fsspec; see `place.Place`."""

import posixpath
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from talweg.store import files
from talweg.store.names import UNFINISHED

RETRY_SECONDS = (0.5, 1.0, 2.0)
"""The pause before each further attempt."""


class Bucket:
    has_lock = False

    def __init__(self, url: str) -> None:
        self.root = url.rstrip("/")
        try:
            from fsspec import url_to_fs

            self._system, self._path = url_to_fs(self.root)
        except ImportError as error:
            raise ImportError(
                "A URL needs talweg's extra `remote`, and the package for its scheme, such as s3fs "
                f"or gcsfs: {error}. Received: dir={url!r}"
            ) from error
        except ValueError as error:
            raise ValueError(f"{error}. Received: dir={url!r}") from error
        self._threads = threading.RLock()
        self._scratch: Path | None = None

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return Bucket, (self.root,)  # a copy has a lock and a connection of its own

    def _at(self, name: str) -> str:
        return posixpath.join(self._path, name)

    def _call(self, operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        self._system.invalidate_cache()  # others write here too, and not every store has a switch
        return _retried(operation, *arguments, **keywords)

    def locate(self, name: str) -> str:
        return f"{self.root}/{name}"

    def create(self) -> None:
        """A bucket has no folders, and is not talweg's to create."""

    @contextmanager
    def turn(self, to_write: bool) -> Iterator[None]:
        with self._threads:
            if self._scratch is not None:
                yield
                return
            with TemporaryDirectory(prefix="talweg-", ignore_cleanup_errors=True) as scratch:
                self._scratch = Path(scratch)
                try:
                    yield
                finally:
                    self._scratch = None

    def visit(self) -> AbstractContextManager[object]:
        return self.turn(to_write=False)

    def names(self) -> list[str]:
        try:
            paths = self._call(self._system.ls, self._path, detail=False)
        except FileNotFoundError:
            return []
        return [posixpath.basename(path.rstrip("/")) for path in paths]

    def size(self, name: str) -> int:
        return int(self._call(self._system.size, self._at(name)))

    stamp = size

    def read(self, name: str) -> bytes:
        return bytes(self._call(self._system.cat_file, self._at(name)))

    def write(self, name: str, text: str) -> None:
        try:
            self._call(self._system.pipe_file, self._at(name), text.encode())
        except FileNotFoundError:
            if "/" not in self._path.strip("/"):
                raise
            # Some stores, such as SFTP, do have folders. The top one must exist.
            self._call(self._system.ls, self._path.strip("/").partition("/")[0])
            self._call(self._system.makedirs, self._path, exist_ok=True)
            self._call(self._system.pipe_file, self._at(name), text.encode())

    def fetch(self, name: str) -> Path:
        assert self._scratch is not None
        local = self._scratch / name
        if not local.exists():
            partial = self._scratch / f"{name}.part"
            self._call(self._system.get_file, self._at(name), str(partial))
            partial.replace(local)
        return local

    def begin(self, token: str) -> Path:
        assert self._scratch is not None
        self.write(f"{UNFINISHED}{token}", "")
        return self._scratch

    def publish(self, written: Path) -> str:
        self._call(self._system.put_file, str(written), self._at(written.name))
        return files.sha256(written)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._call(self._system.rm_file, self._at(name))


def _retried(operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    pauses = list(RETRY_SECONDS)
    while True:
        try:
            return operation(*arguments, **keywords)
        except (FileNotFoundError, PermissionError):
            raise
        except Exception as error:  # each store's client has classes of its own
            if str(error).startswith("Forbidden"):  # gcsfs's word for a 403
                raise PermissionError(str(error)) from error
            if not pauses:
                attempts = len(RETRY_SECONDS) + 1
                raise ConnectionError(f"{error!r}, in {attempts} attempts") from error
            time.sleep(pauses.pop(0))
