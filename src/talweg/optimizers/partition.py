"""One optimizer for each set of variables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import keras

from talweg._core import checks
from talweg._core.paths import no_match_message
from talweg._core.serialization import register
from talweg.backend import Variable
from talweg.engine.chain.parts import SPANNING_OPTIONS
from talweg.engine.facade.holder import checked_inner
from talweg.engine.facade.partitioned import PartitionedOptimizer
from talweg.engine.selection import Selection


@dataclass
class _Routing:
    """Which optimizer, by its place among the distinct ones, gets which variables.

    Attributes:
        places: For each variable of the build. A loaded model's paths may differ from the saved
            one's, so these count for as long as the variables have the same `shapes`.
    """

    selections: list[tuple[Selection, int]]
    default: int
    places: list[int] = field(default_factory=list)
    shapes: list[list[int]] = field(default_factory=list)


@register
class Partition(PartitionedOptimizer):
    """One optimizer that hands each set of variables to an optimizer of its own.

    Use it to train, say, the embedding tables with Adagrad and the rest with Adam. If the sets
    differ only in their rate or their decay, the option `groups` of a single rule is simpler.

    The parts share one clock. `learning_rate` reads the rate of `default`, and setting it scales
    the rates of all parts alike. Each part keeps its fast path, and may be a wrapper itself.

    Args:
        parts: A dict from a regular expression, which is searched in each variable's path, to any
            Keras optimizer. It may also be a list of (selection, optimizer) pairs, in which a
            selection is a regular expression, a layer, a variable, or a list of these. The first
            match wins. An entry that matches nothing gives a warning.
        default: The optimizer of all other variables.
        **options: `clipnorm`, `clipvalue`, `global_clipnorm`, `gradient_accumulation_steps` and
            `loss_scale_factor`, which mean what they mean in Keras and span all parts. `name` is
            accepted too.

    Example:
        >>> table = keras.Variable([1.0, 1.0], name="embeddings")
        >>> bias = keras.Variable([1.0, 1.0], name="bias")
        >>> optimizer = talweg.optimizers.Partition(
        ...     {"embeddings": talweg.optimizers.SGD(0.5)}, default=talweg.optimizers.Adam(0.125)
        ... )
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])] * 2, [table, bias])
        >>> print(table.numpy().round(3), bias.numpy().round(3))
        [-0.5  3. ] [0.875 1.125]
        >>> optimizer.learning_rate = 0.0625
        >>> float(optimizer.parts[0].learning_rate)
        0.25
    """

    def __init__(
        self, parts: Mapping[Any, Any] | Sequence[tuple[Any, Any]], default: Any, **options: Any
    ) -> None:
        pairs = list(parts.items()) if isinstance(parts, Mapping) else parts
        if not isinstance(pairs, list | tuple) or not all(map(_is_pair, pairs)):
            checks.reject("parts", parts, "a dict, or a list of (selection, optimizer) pairs")
        given = [checked_inner(o, "Partition") for o in (*(o for _, o in pairs), default)]
        distinct = list({id(optimizer): optimizer for optimizer in given}.values())
        *places, default_place = (distinct.index(optimizer) for optimizer in given)
        selections = [Selection.of("parts", selected) for selected, _ in pairs]
        super().__init__(distinct, given[-1], **options)
        self._routing = _Routing(list(zip(selections, places, strict=True)), default_place)

    @property
    def parts(self) -> list[Any]:
        """The optimizer of each entry that was given as `parts`, in order."""
        return [self._held.parts[place].optimizer for _, place in self._routing.selections]

    @property
    def default(self) -> Any:
        """The optimizer of the variables that no entry selects."""
        return self._held.parts[self._routing.default].optimizer

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        routing, shapes = self._routing, [list(variable.shape) for variable in variables]
        if shapes != routing.shapes:
            routing.places, routing.shapes = self._route(variables), shapes
        return [
            [v for v, place in zip(variables, routing.places, strict=True) if place == wanted]
            for wanted in range(len(self._held.parts))
        ]

    def _route(self, variables: list[Variable]) -> list[int]:
        places: dict[int, int] = {}
        for selection, place in self._routing.selections:
            matches = selection.among(variables)
            for missing in selection.unmatched(variables):
                self._notices.warn(no_match_message(f"In `parts`, {missing}", variables))
            if matches and all(id(variable) in places for variable in matches):
                self._notices.warn(
                    f"In `parts`, {selection} gets no variable: earlier entries take all that it "
                    "matches, and the first match wins."
                )
            places = {id(variable): place for variable in matches} | places
        return [places.get(id(variable), self._routing.default) for variable in variables]

    def get_config(self) -> dict[str, Any]:
        routing = self._routing
        return {
            "name": self.name,
            **{name: getattr(self, name) for name in SPANNING_OPTIONS},
            "optimizers": [keras.optimizers.serialize(p.optimizer) for p in self._held.parts],
            "parts": [[selection.as_patterns(), place] for selection, place in routing.selections],
            "default": routing.default,
            "places": list(routing.places),
            "shapes": list(routing.shapes),
        }

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        options = dict(config)
        places, shapes = options.pop("places"), options.pop("shapes")
        optimizers = [
            keras.optimizers.deserialize(each, custom_objects) for each in options.pop("optimizers")
        ]
        parts = [(patterns, optimizers[place]) for patterns, place in options.pop("parts")]
        partition = cls(parts, optimizers[options.pop("default")], **options)
        partition._routing.places, partition._routing.shapes = list(places), list(map(list, shapes))
        return partition


def _is_pair(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and len(entry) == 2
