"""The types that a config can name, by family."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from talweg.config.errors import squashed
from talweg.config.fields import Block


@dataclass(frozen=True)
class Kind:
    """`build` takes what the factory supplies, then the block's fields by keyword."""

    block: type[Block]
    build: Callable[..., Any]


@dataclass
class Family:
    """The types that one `type` key chooses from.

    Attributes:
        refused: Known names that cannot be built, each with the reason and the cure.
    """

    label: str
    kinds: dict[str, Kind] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)
    _spellings: dict[str, str] = field(default_factory=dict)

    def add(self, name: str, kind: Kind, *aliases: str) -> None:
        self.kinds[name] = kind
        self._spellings |= {squashed(spelling): name for spelling in (name, *aliases)}

    def refuse(self, name: str, reason: str) -> None:
        self.refused[name] = reason
        self._spellings[squashed(name)] = name

    def canonical(self, spelling: Any) -> str | None:
        """Letter case and separators do not matter."""
        return self._spellings.get(squashed(spelling)) if isinstance(spelling, str) else None


def unnamed(constructor: Callable[..., Any]) -> Callable[..., Any]:
    """For the constructors that have no use for a block's cosmetic `name`."""
    return partial(_without_name, constructor)


def _without_name(constructor: Callable[..., Any], /, *supplied: Any, **fields: Any) -> Any:
    return constructor(*supplied, **{key: v for key, v in fields.items() if key != "name"})
