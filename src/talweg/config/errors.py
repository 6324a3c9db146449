"""What can be wrong with a config, and where."""

import difflib
import reprlib
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeAlias

KeyPath: TypeAlias = tuple[str | int, ...]

_quoter = reprlib.Repr()
_quoter.maxstring = _quoter.maxother = 100
quoted = _quoter.repr


class Problem(NamedTuple):
    message: str
    path: KeyPath = ()
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = ", ".join(filter(None, [self.file, f"line {self.line}" if self.line else ""]))
        return ": ".join(filter(None, [place, dotted(self.path), self.message]))


class ConfigError(ValueError):
    """A config is wrong or ambiguous. The message has one line for each problem.

    Args:
        *problems: What is wrong, each as a message or with its place in the file.

    Attributes:
        problems: Each has a `message`, and the `file`, `line` and key `path` where known.

    Example:
        >>> try:
        ...     talweg.config.load("learning_rate: {type: constant}\\noptimizer: {type: sdg}")
        ... except talweg.config.ConfigError as error:
        ...     print(error.problems[0].line, error.problems[0].path)
        2 ('optimizer', 'type')
    """

    def __init__(self, *problems: Problem | str) -> None:
        super().__init__(*problems)
        self.problems = [p if isinstance(p, Problem) else Problem(p) for p in problems]

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


def dotted(path: KeyPath) -> str:
    return "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in path).lstrip(".")


def squashed(name: Any) -> str:
    """A name without its letter case and its separators."""
    return "".join(filter(str.isalnum, str(name).lower()))


def nearest(name: Any, known: Iterable[str], cutoff: float = 0.7) -> str | None:
    spellings = {squashed(option): option for option in known}
    matches = difflib.get_close_matches(squashed(name)[:100], spellings, 1, cutoff)
    return spellings[matches[0]] if matches else None


def suggestion(name: Any, known: Iterable[str]) -> str:
    known = list(known)
    if name == "eps" and "epsilon" in known:
        placement = ", with `torch_epsilon: true` to add it where torch does"
        return f"Did you mean 'epsilon'{placement * ('torch_epsilon' in known)}?"
    match = nearest(name, known)
    return f"Did you mean {match!r}?" if match else f"Choose from: {', '.join(known)}."
