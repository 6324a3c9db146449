"""A parsed file or a given mapping, as plain data that remembers where it came from."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np

from talweg.config.errors import ConfigError, KeyPath, Problem, quoted, squashed

MOST_BYTES = 5_000_000
MOST_DEPTH = 100
MOST_VALUES = 1_000_000
TOO_DEEP = f"it nests more than {MOST_DEPTH} levels deep."
TOO_MANY = f"with its aliases expanded, it has more than {MOST_VALUES:,} values."

ABSENT: Any = object()


def lookup(tree: Any, path: KeyPath) -> Any:
    """The value at a path, or `ABSENT`."""
    for key in path:
        keys = range(len(tree)) if isinstance(tree, list) else tree
        if not isinstance(tree, dict | list) or key not in keys:
            return ABSENT
        tree = cast(Any, tree)[key]
    return tree


def nested(path: KeyPath, value: Any) -> Any:
    for key in reversed(path):
        value = {key: value}
    return value


def merged(under: Any, over: Any) -> Any:
    """Mappings merge key by key; anything else, null too, replaces."""
    if not (isinstance(under, dict) and isinstance(over, dict)):
        return over
    return under | {key: merged(under.get(key), value) for key, value in over.items()}


def plain(source: Any) -> Any:
    """A copy made of dicts and lists, within the limits."""
    count = 0

    def copy(value: Any, depth: int) -> Any:
        nonlocal count
        count += 1
        if count > MOST_VALUES:
            raise ConfigError(TOO_MANY)
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if not isinstance(value, Mapping | list | tuple):
            return value
        if depth > MOST_DEPTH:
            raise ConfigError(TOO_DEEP)
        if isinstance(value, Mapping):
            return {str(key): copy(item, depth + 1) for key, item in value.items()}
        return [copy(item, depth + 1) for item in value]

    return copy(source, 1)


@dataclass
class Document:
    """A file, or one part of it.

    Attributes:
        root: Where `tree` stands in the whole file.
        repeated: The keys that the file gives twice, with the line of the second.
    """

    tree: Any
    lines: dict[KeyPath, int] = field(default_factory=dict)
    repeated: dict[KeyPath, int | None] = field(default_factory=dict)
    is_protobuf: bool = False
    name: str = "config"
    root: KeyPath = ()

    def part(self, path: KeyPath) -> "Document":
        """The mapping at a path; an empty one if there is nothing."""
        value, root = lookup(self.tree, path), self.root + path
        for repeated, line in self.repeated.items():
            if repeated[: len(root)] == root[: len(repeated)]:
                raise ConfigError(Problem("this key is given twice.", repeated, self.name, line))
        if value is not ABSENT and not isinstance(value, dict | None):
            raise ConfigError(self.problem(f"must be a mapping. Received: {quoted(value)}", path))
        return replace(self, tree=value if isinstance(value, dict) else {}, root=root)

    def problem(self, message: str, path: KeyPath = ()) -> Problem:
        """Placed on the line of the key, or of the nearest key around it."""
        path, line = self.root + path, None
        for length in range(len(path), 0, -1):
            line = self.lines.get(path[:length]) or self._line_of_variant(path[:length])
            if line:
                break
        return Problem(message, path, self.name, line)

    def _line_of_variant(self, path: KeyPath) -> int | None:
        """A type's block may be spelt in another letter case."""
        wanted = list(map(squashed, path))
        alike = (other for other in self.lines if len(other) == len(path))
        return next((self.lines[p] for p in alike if list(map(squashed, p)) == wanted), None)


class Stack:
    """Documents laid over each other, the last on top. `main` is blamed for what is missing."""

    def __init__(self, layers: list[Document], main: Document) -> None:
        self.layers, self.main = layers, main
        self.tree: dict[str, Any] = {}
        for layer in layers:
            self.tree = merged(self.tree, layer.tree)

    def origin(self, path: KeyPath) -> Document | None:
        having = (layer for layer in self.layers[::-1] if lookup(layer.tree, path) is not ABSENT)
        return next(having, None)

    def problem(self, message: str, path: KeyPath) -> Problem:
        return (self.origin(path) or self.main).problem(message, path)
