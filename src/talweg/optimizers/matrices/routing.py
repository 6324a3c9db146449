"""Which of a model's weights are matrices for Muon, in a form that survives saving."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any, NamedTuple, Self

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.layers import own_weights
from talweg._core.paths import path_matches, some_paths
from talweg._core.variables import path_of
from talweg.backend import Variable
from talweg.optimizers.matrices.heads import find_heads
from talweg.optimizers.matrices.layout import Layout
from talweg.optimizers.matrices.reading import (
    could_be_matrix,
    own_layouts,
    unread_weights,
)


class _Entry(NamedTuple):
    """One weight. Without `roles` it goes to AdamW; see `Layout`."""

    path: str
    shape: tuple[int, ...]
    roles: str = ""
    groups: int = 1


@dataclass
class Routing:
    """An entry for each weight of a model, frozen or not.

    While the model is at hand, an entry is found by its variable. A config has lost those, and
    a loaded model's paths may differ or repeat. So it lists the entries that the optimizer will
    be built with, in order, and paths count only where the shapes do not fit that list.

    Attributes:
        variables: Those that are known, each with the place of its entry, by their `id`.
        trained: The places of the entries that the optimizer is, or is expected to be, built with.
        guesses_heads: Whether a head that is only probable counts as one.
    """

    entries: list[_Entry] = field(default_factory=list)
    trained: list[int] = field(default_factory=list)
    variables: dict[int, tuple[Variable, int]] = field(default_factory=dict)
    model: Any = None
    guesses_heads: bool = True

    @classmethod
    def of(cls, model: Any, excluded: Sequence[str] | None, warn: Callable[[str], None]) -> Self:
        if not isinstance(model, keras.Model):
            checks.reject("model", model, "a Keras model")
        if not model.built or not model.weights:
            raise ValueError(
                "`Muon.for_model` reads the model's weights, so the model must be built. Give it a "
                f"`keras.Input`, or call it on a batch first. Received: {model.name!r}, unbuilt"
            )
        routing = cls(model=model, guesses_heads=excluded is None)
        routing._read_model()
        for message in _doubts(model, excluded):
            warn(message)
        return routing

    def _read_model(self) -> None:
        """Add the weights that are new, as those of LoRA may be."""
        if self.model is None:
            return
        new = [weight for weight in self.model.weights if id(weight) not in self.variables]
        if not new:
            return
        heads = find_heads(self.model)
        guessed = [layer for _, layers in heads.guesses if self.guesses_heads for layer in layers]
        in_heads = {id(w) for layer in heads.layers + guessed for w in own_weights(layer)}
        layouts: dict[int, Layout] = {}
        for layer in keras_private.all_layers(self.model):
            layouts |= own_layouts(layer)
        for weight in new:
            layout = layouts.get(id(weight))
            is_matrix = layout and min(layout.matrix) > 1 and id(weight) not in in_heads
            self._add(weight, layout if is_matrix else None)

    def _add(self, variable: Variable, layout: Layout | None) -> None:
        entry = _Entry(path_of(variable), tuple(variable.shape))
        self.variables[id(variable)] = variable, len(self.entries)
        self.entries.append(_Entry(entry.path, *layout) if layout else entry)

    def layout_of(self, variable: Variable) -> Layout | None:
        if id(variable) not in self.variables:
            self._read_model()
        known = self.variables.get(id(variable))
        place = known[1] if known else self._place_by_path(variable)
        entry = None if place is None else self.entries[place]
        return Layout(*entry[1:]) if entry and entry.roles else None

    def bind(self, variables: list[Variable]) -> list[Variable]:
        """Note what the optimizer is built with, and return any unknown matrices among it."""
        self._read_model()
        if not any(id(variable) in self.variables for variable in variables):
            self._recognize(variables)
        strangers = [variable for variable in variables if id(variable) not in self.variables]
        for variable in strangers:
            self._add(variable, None)
        self.trained = [self.variables[id(variable)][1] for variable in variables]
        self.model = None
        return list(filter(could_be_matrix, strangers))

    def _recognize(self, variables: list[Variable]) -> None:
        """The variables are those of another copy of the model."""
        kinds = [_kind(path_of(variable), variable.shape) for variable in variables]
        expected = [self.entries[place] for place in self._expected()]
        places: Sequence[int | None] = self._expected()
        if kinds != [_kind(entry.path, entry.shape) for entry in expected]:
            places = list(map(self._place_by_path, variables))
        pairs = zip(variables, places, strict=True)
        self.variables = {id(v): (v, place) for v, place in pairs if place is not None}

    def _place_by_path(self, variable: Variable) -> int | None:
        """Of the entries of its kind, that whose path ends most like its own, if that is clear."""
        parts, kind = path_of(variable).split("/")[::-1], _kind(path_of(variable), variable.shape)

        def likeness(entry: _Entry) -> int:
            pairs = zip(parts, entry.path.split("/")[::-1], strict=False)
            return len(list(takewhile(lambda pair: pair[0] == pair[1], pairs)))

        scores = {p: likeness(e) for p, e in enumerate(self.entries) if _kind(*e[:2]) == kind}
        highest = max(scores.values(), default=0)
        best = [place for place, score in scores.items() if score == highest]
        return best[0] if len({self.entries[place][1:] for place in best}) == 1 else None

    def _expected(self) -> list[int]:
        """Keras builds a loaded model's optimizer with the weights that are trainable by then."""
        if self.model is not None:
            self._read_model()
            return [self.variables[id(weight)][1] for weight in self.model.trainable_weights]
        frozen = {place for variable, place in self.variables.values() if not variable.trainable}
        return [place for place in self.trained if place not in frozen]

    def copy(self) -> Self:
        """For another optimizer of the same model."""
        return replace(self, entries=list(self.entries), variables=dict(self.variables))

    def get_config(self) -> dict[str, Any]:
        trained = self._expected()
        weights = [[path, list(shape), *layout] for path, shape, *layout in self.entries]
        return {"weights": weights, "trained": trained}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        entries = [
            _Entry(path, tuple(shape), *layout) for path, shape, *layout in config["weights"]
        ]
        return cls(entries, list(config["trained"]))


def _doubts(model: Any, excluded: Sequence[str] | None) -> list[str]:
    doubts = []
    if excluded is None:
        for holder, heads in find_heads(model).guesses:
            names = " and ".join(repr(head.name) for head in heads) or "no layer"
            doubts.append(
                f"`Muon.for_model` cannot see the order in which {holder.name!r} calls its layers. "
                f"It takes {names} for the output head, which goes to AdamW. To choose yourself, "
                'pass `exclude_layers=["<a pattern of its path>"]`, or `[]` if there is none.'
            )
    unread = [
        weight
        for layer in keras_private.all_layers(model)
        for weight in unread_weights(layer)
        if weight.trainable and not path_matches(weight, excluded)
    ]
    if unread:
        doubts.append(
            f"`Muon.for_model` gives {some_paths(unread)} to AdamW, as their layers do not tell "
            "which axes are inputs. Hold a kernel in a `Dense` or `EinsumDense` layer to have Muon "
            "train it, or list it in `exclude_layers` to keep it with AdamW."
        )
    return doubts


def _kind(path: str, shape: Sequence[int]) -> tuple[str, tuple[int, ...]]:
    """What a weight has in every copy of a model: its shape, and its name but for a number."""
    return path.rpartition("/")[2].rstrip("0123456789_"), tuple(shape)
