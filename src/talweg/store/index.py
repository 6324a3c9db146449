"""The index of a checkpoint folder; docs/checkpoints.md gives the format."""

import json
import math
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

INDEX_NAME = "talweg-index.json"
VERSION = 1
ROLES = ("best", "latest", "kept")
NAME = re.compile(r"[^./\\:\x00-\x1f][^/\\:\x00-\x1f]{0,99}")
FILE_NAME = re.compile(
    rf"(?P<name>{NAME.pattern})-(?P<step>\d{{8,}})-(?P<token>[0-9a-f]{{12}})\.(keras|weights\.h5)"
)


class DamagedIndexError(ValueError):
    """The index is not one that this store could have written."""


@dataclass(frozen=True)
class Record:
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
        return {path for roles in self.names.values() for paths in roles.values() for path in paths}

    def dumps(self) -> str:
        files = {path: asdict(record) for path, record in self.files.items()}
        return json.dumps({"version": VERSION, **vars(self), "files": files}, indent=1)

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / INDEX_NAME
        try:
            content = json.loads(path.read_bytes())
            version = content.pop("version")
            if version <= VERSION:
                files = {name: Record(**record) for name, record in content.pop("files").items()}
                index = cls(files=files, **content)
                index._check()
                return index
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            raise DamagedIndexError(f"The index {str(path)!r} is damaged: {error!r}") from error
        raise ValueError(
            f"The index {str(path)!r} has version {version}, and this talweg reads up to "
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
