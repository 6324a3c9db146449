"""`tfa.optimizers.MultiOptimizer`."""

from dataclasses import dataclass, field
from typing import Any, Self

import keras

from talweg._core.serialization import deserialized, register_as
from talweg._core.variables import path_of
from talweg.backend import Variable
from talweg.engine.adapter import checked_inner
from talweg.engine.partitioned import PartitionedOptimizer


@dataclass
class _Group:
    """`members` are layers, variables or paths. Paths may change on loading; positions do not."""

    optimizer: Any
    members: list[Any]
    positions: list[int] = field(default_factory=list)

    def variables(self) -> list[Variable]:
        members = (member for member in self.members if not isinstance(member, str))
        return [v for member in members for v in getattr(member, "weights", [member])]

    def paths(self) -> list[str]:
        named = [member.removesuffix(":0") for member in self.members if isinstance(member, str)]
        return named + [path_of(variable) for variable in self.variables()]

    def choose(self, variables: list[Variable]) -> list[Variable]:
        own = {id(variable) for variable in self.variables()}
        paths = {member.removesuffix(":0") for member in self.members if isinstance(member, str)}
        self.positions = self.positions or [
            place for place, v in enumerate(variables) if id(v) in own or path_of(v) in paths
        ]
        return [variables[place] for place in self.positions]


@register_as("AddonsMultiOptimizer")
class MultiOptimizer(PartitionedOptimizer):
    """An optimizer for each group of layers. Weights in no group are not trained.

    `learning_rate` is that of the first optimizer; setting it scales all of them alike.

    Args:
        optimizers_and_layers: Pairs of an optimizer and a layer, a model or a list of layers.
        optimizer_specs: Instead, dicts with an "optimizer" and the paths of its "weights".
    """

    def __init__(
        self,
        optimizers_and_layers: list[Any] | None = None,
        optimizer_specs: list[dict[str, Any]] | None = None,
        name: str = "MultiOptimizer",
    ) -> None:
        if bool(optimizers_and_layers) == bool(optimizer_specs):
            raise RuntimeError("Pass one of `optimizers_and_layers` and `optimizer_specs`.")
        groups = [
            _Group(optimizer, list(layers) if isinstance(layers, list | tuple) else [layers])
            for optimizer, layers in optimizers_and_layers or ()
        ] + [
            _Group(spec["optimizer"], list(spec["weights"]), list(spec.get("positions", ())))
            for spec in map(deserialized, optimizer_specs or ())
        ]
        for group in groups:
            group.optimizer = checked_inner(group.optimizer, "MultiOptimizer")
        super().__init__([group.optimizer for group in groups], default=None, name=name)
        self._groups = groups

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        layers = layers_or_model if isinstance(layers_or_model, list) else [layers_or_model]
        return {"optimizer": optimizer, "weights": _Group(optimizer, layers).paths()}

    @property
    def optimizer_specs(self) -> list[dict[str, Any]]:
        return [{"optimizer": group.optimizer, "weights": group.paths()} for group in self._groups]

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        chosen = [group.choose(variables) for group in self._groups]
        trained = {place for group in self._groups for place in group.positions}
        if left := [path_of(v) for place, v in enumerate(variables) if place not in trained]:
            self._notices.warn(f"{left} have no optimizer, and stay as they are.")
        return chosen

    def build_state(self, variables: list[Variable]) -> None:
        self._build_parts(variables, holder=None)  # its files have no variable for a part's scale

    def get_config(self) -> dict[str, Any]:
        specs = [
            {
                "optimizer": keras.optimizers.serialize(group.optimizer),
                "weights": group.paths(),
                "positions": group.positions,
            }
            for group in self._groups
        ]
        return {"name": self.name, "optimizer_specs": specs}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))
