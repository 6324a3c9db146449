"""The names of a checkpoint folder's files; docs/checkpoint-format.md gives the format."""

import re
import secrets
from collections import defaultdict
from collections.abc import Collection

INDEX_NAME = "talweg-index.json"
UNFINISHED = ".talweg-tmp-"
"""With a save's token, it marks that save's file as not yet committed."""

NAME = re.compile(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,99}")
FILE_NAME = re.compile(
    rf"(?P<name>{NAME.pattern})-(?P<step>\d{{8,}})-(?P<token>[0-9a-f]{{12}})"
    r"(\.part-(?P<part>\d+)-of-(?P<owner>[0-9a-f]{12}))?"
    r"\.(keras|weights\.h5|on-(?P<parent>[0-9a-f]{12})\.delta\.h5)"
)


def new_token() -> str:
    return secrets.token_hex(6)


def part_of(file: str, part: str) -> str | None:
    """One of the groups of `FILE_NAME`; None for a stranger's file."""
    match = FILE_NAME.fullmatch(file)
    return match and match[part]


def step_of(file: str) -> int:
    return int(part_of(file, "step") or 0)


def is_delta(file: str) -> bool:
    return part_of(file, "parent") is not None


def is_part(file: str) -> bool:
    """Whether it has one worker's rows, for the checkpoint whose token is its "owner"."""
    return part_of(file, "owner") is not None


def delta_suffix(parent: str) -> str:
    """A delta's name says what it rests on, so that it is known without the index too."""
    return f".on-{part_of(parent, 'token')}.delta.h5"


class Chains:
    """Which of some files rest on which, and which are parts of which."""

    def __init__(self, files: Collection[str]) -> None:
        self._by_token = {part_of(file, "token"): file for file in files}
        self._parts: dict[str | None, dict[int, str]] = defaultdict(dict)
        for file in filter(is_part, files):
            self._parts[part_of(file, "owner")][int(part_of(file, "part") or 0)] = file

    def parts_of(self, file: str) -> dict[int, str]:
        return dict(sorted(self._parts.get(part_of(file, "token"), {}).items()))

    def needed_by(self, file: str) -> list[str]:
        return [link for each in (file, *self.parts_of(file).values()) for link in self.of(each)]

    def of(self, file: str) -> list[str]:
        """From the base to the file itself. It starts with a delta if a link is gone."""
        chain = [file]
        while is_delta(chain[0]):
            parent = self._by_token.get(part_of(chain[0], "parent"))
            if parent is None or parent in chain:
                break
            chain.insert(0, parent)
        return chain
