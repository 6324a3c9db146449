"""Which variables are spared weight decay. Unlike Keras's, these survive saving."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from talweg._core import checks
from talweg._core.paths import some_of
from talweg._core.variables import name_of, path_of
from talweg.backend import Variable


@dataclass
class DecayExclusions:
    """Name patterns, and single variables: as objects, or as a config names them."""

    names: list[str] = field(default_factory=list)
    variables: list[Variable] = field(default_factory=list)
    paths: list[str] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        checks.patterns("var_names", self.names)

    def resolve(self, variables: Sequence[Variable]) -> list[bool]:
        """Whether each variable is excluded.

        From here on single variables go by position, as their paths may differ after loading.
        """
        listed = {id(variable) for variable in self.variables}
        self.positions = [
            position
            for position, variable in enumerate(variables)
            if id(variable) in listed
            or path_of(variable) in self.paths
            or position in self.positions
        ]
        self.variables, self.paths = [], []
        return [
            position in self.positions or any(re.search(n, name_of(variable)) for n in self.names)
            for position, variable in enumerate(variables)
        ]

    def complaints(self, variables: Sequence[Variable]) -> list[str]:
        """One for each pattern that spares no variable."""
        names = dict.fromkeys(map(name_of, variables))
        return [
            f"In `exclude_from_weight_decay`, {pattern!r} matches none of the variables' names, "
            f"which are {some_of(list(names))}. To go by layers or whole paths, give `groups=` "
            "`talweg.groups.no_decay(model)` or a `Group` with `decay_scale=0`."
            for pattern in self.names
            if not any(re.search(pattern, name) for name in names)
        ]

    def get_config(self) -> dict[str, Any]:
        paths = self.paths + [path_of(variable) for variable in self.variables]
        config = {"names": self.names, "paths": paths, "positions": self.positions}
        return {key: value for key, value in config.items() if value}
