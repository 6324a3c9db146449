"""`tfa.optimizers.MultiOptimizer`."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from talweg._core import checks, keras_private
from talweg._core.serialization import deserialized, register_as
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable
from talweg.engine.base import Pairs, RowAwareOptimizer
from talweg.wrappers.base import apply_to, checked_inner


@dataclass
class _Part:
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
class MultiOptimizer(RowAwareOptimizer):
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
        parts = [
            _Part(optimizer, list(layers) if isinstance(layers, list | tuple) else [layers])
            for optimizer, layers in optimizers_and_layers or ()
        ] + [
            _Part(spec["optimizer"], list(spec["weights"]), list(spec.get("positions", ())))
            for spec in map(deserialized, optimizer_specs or ())
        ]
        for part in parts:
            part.optimizer = checked_inner(part.optimizer, "MultiOptimizer")
            if factor := part.optimizer.loss_scale_factor:
                checks.reject("loss_scale_factor", factor, "left out, as the loss is shared")
        super().__init__(learning_rate=lambda: parts[0].optimizer.learning_rate, name=name)
        self._parts = parts

    @classmethod
    def create_optimizer_spec(cls, optimizer: Any, layers_or_model: Any) -> dict[str, Any]:
        layers = layers_or_model if isinstance(layers_or_model, list) else [layers_or_model]
        return {"optimizer": optimizer, "weights": _Part(optimizer, layers).paths()}

    @property
    def optimizer_specs(self) -> list[dict[str, Any]]:
        return [{"optimizer": part.optimizer, "weights": part.paths()} for part in self._parts]

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that `dir` leads it to, and this one stores their state.
        return [name for name in super().__dir__() if name != "optimizer_specs"]

    @property
    def variables(self) -> list[Variable]:
        return [*super().variables, *(v for part in self._parts for v in part.optimizer.variables)]

    @property
    def learning_rate(self) -> Tensor:
        return self._parts[0].optimizer.learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        rates = [float(keras.ops.convert_to_numpy(p.optimizer.learning_rate)) for p in self._parts]
        if callable(value) or not rates[0]:
            checks.reject("learning_rate", value, "set on each optimizer itself")
        for part, rate in zip(self._parts, rates, strict=True):
            part.optimizer.learning_rate = rate * float(value) / rates[0]

    def _ours(self) -> list[Any]:
        return [p.optimizer for p in self._parts if isinstance(p.optimizer, RowAwareOptimizer)]

    def tables(self) -> list[Variable]:
        return [table for optimizer in self._ours() for table in optimizer.tables()]

    def quiet_tables(self) -> list[Variable]:
        return [table for optimizer in self._ours() for table in optimizer.quiet_tables()]

    def settle(self) -> None:
        for optimizer in self._ours():
            optimizer.settle()

    def build_state(self, variables: list[Variable]) -> None:
        for part in self._parts:
            if own := part.choose(variables):
                part.optimizer.build(own)
        trained = {place for part in self._parts for place in part.positions}
        if left := [path_of(v) for place, v in enumerate(variables) if place not in trained]:
            self._notices.warn(f"{left} have no optimizer, and stay as they are.")

    def apply_pairs(self, pairs: Pairs) -> None:
        by_position = {self.position(variable): (g, variable) for g, variable in pairs}
        for part in self._parts:
            if own := [by_position[place] for place in part.positions if place in by_position]:
                apply_to(part.optimizer, own)
        self._count_call()

    def end_fit(self, variables: list[Variable]) -> None:
        known = keras_private.built_variables(self)
        for part in filter(lambda part: part.positions and self.built, self._parts):
            part.optimizer.finalize_variable_values([known[place] for place in part.positions])

    def get_config(self) -> dict[str, Any]:
        specs = [
            {
                "optimizer": keras.optimizers.serialize(part.optimizer),
                "weights": part.paths(),
                "positions": part.positions,
            }
            for part in self._parts
        ]
        return {"name": self.name, "optimizer_specs": specs}

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        return cls(**deserialized(config, custom_objects))
