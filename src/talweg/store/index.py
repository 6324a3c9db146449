"""The index of a checkpoint folder; docs/checkpoint-format.md gives the format."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from talweg.store.names import FILE_NAME, Chains, is_delta, is_part
from talweg.store.names import INDEX_NAME as INDEX_NAME

VERSION = 3
ROLES = ("best", "latest", "kept")


class DamagedIndexError(ValueError):
    """The index is not one that this store could have written."""


@dataclass(frozen=True)
class Record:
    """`sha256` is empty for a file that was found in the folder, and not yet written down."""

    step: int
    score: float | None
    size: int
    sha256: str


@dataclass
class Index:
    mode: str
    files: dict[str, Record] = field(default_factory=dict)
    names: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    evicted: list[str] = field(default_factory=list)

    def listed(self, name: str, role: str) -> list[str]:
        return list(self.names.get(name, {}).get(role, ()))

    def in_use(self) -> set[str]:
        """The files that have a role, their parts, and all that those rest on."""
        listed = {path for roles in self.names.values() for own in roles.values() for path in own}
        chains = Chains(self.files)
        return {link for path in listed for link in chains.needed_by(path)}

    def dumps(self) -> str:
        """The oldest version that will do, so that older releases can open the folder."""
        paths = *self.files, *self.evicted
        version = 3 if any(map(is_part, paths)) else 2 if any(map(is_delta, paths)) else 1
        files = {path: asdict(record) for path, record in self.files.items()}
        return json.dumps({"version": version, **vars(self), "files": files}, indent=1)

    @classmethod
    def loads(cls, text: bytes, location: str) -> Self:
        try:
            content = json.loads(text)
            version = content.pop("version")
            if version <= VERSION:
                files = {name: Record(**record) for name, record in content.pop("files").items()}
                index = cls(files=files, **content)
                index._check()
                return index
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedIndexError(f"The index {location!r} is damaged: {error!r}") from error
        raise ValueError(
            f"The index {location!r} has version {version}, and this talweg reads up to "
            f"{VERSION}. Upgrade talweg."
        )

    def _check(self) -> None:
        # A plain file name of our own pattern cannot reach outside the folder.
        for path in (*self.files, *self.evicted):
            _expect(FILE_NAME.fullmatch(path), "file name", path)
        _expect(self.mode in ("min", "max", "custom"), "mode", self.mode)
        _expect(self.in_use() == set(self.files), "lists", self.names)
        _expect(self.files.keys().isdisjoint(self.evicted), "evicted", self.evicted)
        for record in self.files.values():
            _expect(isinstance(record.step, int), "step", record.step)
            _expect(record.score is None or math.isfinite(record.score), "score", record.score)
        for name in self.names:
            scores = [self.files[path].score for path in self.listed(name, "best")]
            _expect(None not in scores, "scores", scores)


def _expect(condition: Any, what: str, value: Any) -> None:
    if not condition:
        raise ValueError(f"bad {what}: {value!r}")
