"""Where a checkpoint folder is: what a disk and a bucket both offer."""

import os
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from talweg.store.bucket import Bucket
from talweg.store.disk import Disk

# One letter is a drive. `pathlib` drops the second slash.
_URL = re.compile(r"(?P<scheme>([a-z]\w+::)*[a-z][a-z0-9+.-]+)://?(?P<rest>.*)", re.DOTALL)


class Place(Protocol):
    """Files are named within the folder, and every failure is an `OSError`."""

    root: str
    has_lock: bool

    def locate(self, name: str) -> str: ...

    def create(self) -> None: ...

    def turn(self, to_write: bool) -> AbstractContextManager[object]:
        """A block that no other writer enters, if there is a lock. Blocks may nest."""

    def visit(self) -> AbstractContextManager[object]:
        """A turn without the lock, for a worker whose first one holds it for all."""

    def names(self) -> list[str]: ...

    def size(self, name: str) -> int: ...

    def stamp(self, name: str) -> object:
        """Something cheap that differs once the file is overwritten."""

    def read(self, name: str) -> bytes: ...

    def write(self, name: str, text: str) -> None:
        """All or nothing."""

    def fetch(self, name: str) -> Path:
        """A local file with its content, until the turn ends."""

    def begin(self, token: str) -> Path:
        """Mark a save as unfinished, and return a local folder to write its file in."""

    def publish(self, written: Path) -> str:
        """Put that file in the folder for good, and return its SHA-256."""

    def remove(self, name: str) -> None:
        """A file or a mark, if it exists."""


def place_at(location: str | os.PathLike[str]) -> Place:
    text = os.fspath(location)
    if not (url := _URL.fullmatch(text)):
        return Disk(Path(text).expanduser())
    if url["scheme"] == "file":
        return Disk(Path("/", url["rest"]))
    return Bucket(f"{url['scheme']}://{url['rest']}")
