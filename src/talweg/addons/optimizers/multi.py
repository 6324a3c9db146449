"""`tfa.optimizers.MultiOptimizer`."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from talweg._core.serialization import deserialized, register_as
from talweg._core.variables import path_of
from talweg.addons.keras2.methods import LegacyMethods
from talweg.backend import Variable
from talweg.engine.facade.holder import checked_inner
from talweg.engine.facade.partitioned import PartitionedOptimizer


@dataclass
class _Pair:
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
class MultiOptimizer(LegacyMethods, PartitionedOptimizer):
    """An optimizer for each group of layers. Weights in no group are not trained.

    `learning_rate` is that of the first optimizer; setting it scales all of them alike. An
    optimizer that stands in several pairs takes one step for all of them.

    Args:
        optimizers_and_layers: Pairs of an optimizer and a layer, a model or a list of layers.
        optimizer_specs: Instead, dicts with an "optimizer" and the paths of its "weights".
        name: The optimizer's name.

    Example:
        >>> body, head = keras.layers.Dense(2), keras.layers.Dense(1)
        >>> model = keras.Sequential([keras.Input((3,)), body, head])
        >>> pairs = [(keras.optimizers.Adam(1e-4), body), (keras.optimizers.Adam(1e-2), head)]
        >>> model.compile(talweg.addons.optimizers.MultiOptimizer(pairs), "mse")
        >>> history = model.fit(np.ones((4, 3)), np.ones((4, 1)), verbose=0)
    """

    _stores_scales_of_parts = False

    def __init__(
        self,
        optimizers_and_layers: list[Any] | None = None,
        optimizer_specs: list[dict[str, Any]] | None = None,
        name: str = "MultiOptimizer",
    ) -> None:
        if bool(optimizers_and_layers) == bool(optimizer_specs):
            raise RuntimeError("Pass one of `optimizers_and_layers` and `optimizer_specs`.")
        pairs = [
            _Pair(optimizer, list(layers) if isinstance(layers, list | tuple) else [layers])
            for optimizer, layers in optimizers_and_layers or ()
        ] + [
            _Pair(spec["optimizer"], list(spec["weights"]), list(spec.get("positions", ())))
            for spec in map(deserialized, optimizer_specs or ())
        ]
        for pair in pairs:
            if type(pair.optimizer) is int:  # in a config, the place of the first pair that has it
                pair.optimizer = pairs[pair.optimizer].optimizer
            pair.optimizer = checked_inner(pair.optimizer, "MultiOptimizer")
        distinct = {id(pair.optimizer): pair.optimizer for pair in pairs}
        super().__init__(list(distinct.values()), default=None, name=name)
        self._pairs = pairs

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        layers = layers_or_model if isinstance(layers_or_model, list) else [layers_or_model]
        return {"optimizer": optimizer, "weights": _Pair(optimizer, layers).paths()}

    @classmethod
    def maybe_initialize_optimizer_spec(cls, optimizer_spec: dict[str, Any]) -> dict[str, Any]:
        """Replace a serialized "optimizer" in the spec by the optimizer itself."""
        optimizer_spec.update(deserialized({"optimizer": optimizer_spec["optimizer"]}))
        return optimizer_spec

    @property
    def optimizer_specs(self) -> list[dict[str, Any]]:
        return [{"optimizer": pair.optimizer, "weights": pair.paths()} for pair in self._pairs]

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        chosen: dict[int, dict[int, Variable]] = {}
        for pair in self._pairs:
            own = chosen.setdefault(id(pair.optimizer), {})
            own |= {id(variable): variable for variable in pair.choose(variables)}
        trained = {place for pair in self._pairs for place in pair.positions}
        if left := [path_of(v) for place, v in enumerate(variables) if place not in trained]:
            self._notices.warn(f"{left} have no optimizer, and stay as they are.")
        return [list(own.values()) for own in chosen.values()]

    def _variables_for(
        self, grads: Sequence[Any], variables: Iterable[Variable] | None
    ) -> list[Variable]:
        if variables is not None and not self.built:  # later calls may bring the other pairs'
            variables = list(variables)
            of_pairs = [v for pair in self._pairs for v in pair.variables() if v.trainable]
            self.build({id(v): v for v in (*variables, *of_pairs)}.values())
        return super()._variables_for(grads, variables)

    def get_config(self) -> dict[str, Any]:
        held = [id(pair.optimizer) for pair in self._pairs]
        specs = [
            {
                "optimizer": keras.optimizers.serialize(pair.optimizer)
                if (first := held.index(held[place])) == place
                else first,
                "weights": pair.paths(),
                "positions": pair.positions,
            }
            for place, pair in enumerate(self._pairs)
        ]
        return {"name": self.name, "optimizer_specs": specs}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))
