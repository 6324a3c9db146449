"""The argument `vocabularies` of a warm start, and the axes that its tokens lie along."""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import keras
import numpy as np

from talweg._core import checks
from talweg._core.keras_hooks import keras_private, layer_state
from talweg.checkpoints import renumbering
from talweg.checkpoints.feeds import Feeds, has_ids
from talweg.checkpoints.lookups import Lookup
from talweg.checkpoints.moving import Move, Shape
from talweg.checkpoints.pairing import Pairing
from talweg.checkpoints.renumbering import Plan

Vocabularies: TypeAlias = Mapping[str, Any]
_FORMS = "a pair `(old_tokens, new_tokens)` or a lookup layer of the model, perhaps with an axis"


@dataclass(frozen=True)
class Entry:
    """What `vocabularies` says of the layers of one name.

    Attributes:
        owners: Those layers and the ones within them, as far as they have weights of their own.
        tokens: The new ones, if they were listed.
        lookup: The one that was given in their place.
    """

    name: str
    owners: list[Any]
    plan: Plan = None
    lengths: tuple[int, int] | None = None
    tokens: Sequence[Hashable] = ()
    lookup: Lookup | None = None
    axis: int | None = None

    @property
    def weights(self) -> list[Any]:
        return [weight for owner in self.owners for weight in layer_state.own_weights(owner)]

    def is_about(self, lookup: Lookup) -> bool:
        if self.lookup:
            return self.lookup.numbers_like(lookup)
        own = lookup.tokens if lookup.kind == "tokens" else []
        listed = self.tokens[len(lookup.special_rows) :][: len(own)]
        return bool(own) and listed == own

    def plans(self, saved: Mapping[int, Shape], feeds: Feeds) -> dict[int, Plan]:
        """By the weights' `id`s, as `saved` has their shapes in the checkpoint."""
        if self.lengths is None:
            return dict.fromkeys(map(id, self.weights))
        plans: dict[int, Plan] = {}
        for owner in self.owners:
            weights = [w for w in layer_state.own_weights(owner) if id(w) in saved]
            for weight, axis in self._axes(owner, weights, saved, feeds):
                plans[id(weight)] = along(self.plan, axis, saved[id(weight)], weight)
        if not plans:
            self._check_old_length(saved)
        return plans

    def _axes(
        self, owner: Any, weights: list[Any], saved: Mapping[int, Shape], feeds: Feeds
    ) -> list[tuple[Any, int]]:
        fitting = [(w, axes) for w in weights if (axes := self._fitting(saved[id(w)], w.shape))]
        if isinstance(owner, keras.layers.Embedding):
            return [
                (w, axis_of_ids(w)) for w, axes in fitting if has_ids(w) and axis_of_ids(w) in axes
            ]
        if not isinstance(owner, keras.layers.Dense):
            return [(w, self._one_of(axes, w)) for w, axes in fitting]
        kernel, axes = next(((w, axes) for w, axes in fitting if w.name == "kernel"), (None, []))
        if all(weight.name != "kernel" for weight in weights):  # it has LoRA, and is not loaded
            axes = [1]
        if any(isinstance(each, keras.layers.Embedding) for each in self.owners):
            axes = [] if id(owner) in feeds.hidden else [axis for axis in axes if axis]
        if len(axes) == 2:
            reads_tokens = bool(feeds.direct(kernel) or (self.lookup and not self.lookup.gives_ids))
            if reads_tokens == (id(owner) in feeds.hidden):
                axes = [0 if reads_tokens else 1]
        if not axes:
            return []
        if axes != [1] and self._one_of(axes, kernel) == 0:
            return [(kernel, 0)]
        return [(w, len(w.shape) - 1) for w, own in fitting if len(w.shape) - 1 in own]

    def _fitting(self, old: Shape, new: Shape) -> list[int]:
        """The axes with an entry for each token. Behind a lookup, a lone layer may have more."""
        assert self.lengths is not None
        if len(old) != len(new):
            return []
        axes = [a for a in range(len(new)) if (old[a], new[a]) == self.lengths]
        if self.lookup and len(self.owners) == 1 and not axes:
            axes = [a for a in range(len(new)) if has_room((old[a], new[a]), self.lengths)]
        is_chosen = self.axis is not None and len(new) > 1
        return [a for a in axes if not is_chosen or self.axis in (a, a - len(new))]

    def _one_of(self, axes: list[int], weight: Any) -> int:
        if len(axes) > 1 and weight.name != "embeddings":
            raise ValueError(
                f"The tokens of {self.name!r} could lie along any of the axes {axes} of "
                f"{weight.path!r}, whose shape is {tuple(weight.shape)}. Add the axis to its entry "
                "in `vocabularies`, as in `(old_tokens, new_tokens, axis)`."
            )
        return axes[0]

    def _check_old_length(self, saved: Mapping[int, Shape]) -> None:
        assert self.lengths is not None
        weight = next((w for w in self.weights if id(w) in saved and len(w.shape) > 1), None)
        if weight is not None:
            raise ValueError(
                f"The old vocabulary of {self.name!r} has {self.lengths[0]} tokens and the new one "
                f"{self.lengths[1]}, but its weight has shape {saved[id(weight)]} in the "
                f"checkpoint and {tuple(weight.shape)} in the model"
                f"{'' if self.axis is None else f', and the axis is {self.axis}'}. "
                "Give one token for each row."
            )


def has_room(lengths: tuple[int, int], needed: tuple[int, int]) -> bool:
    return lengths[0] >= needed[0] and lengths[1] >= needed[1]


def axis_of_ids(weight: Any) -> int:
    """Of a weight of an `Embedding`. One that is reversible may have a matrix for its outputs."""
    return len(weight.shape) - 1 if weight.name.startswith("reverse_") else 0


def along(plan: Plan, axis: int, saved: Shape, weight: Any) -> Plan:
    if not isinstance(plan, Move) or len(saved) != len(weight.shape):
        return plan
    return renumbering.along(plan, axis, (saved[axis], weight.shape[axis]))


def checked_entries(model: Any, vocabularies: Vocabularies, lookups: Pairing) -> list[Entry]:
    if not isinstance(vocabularies, Mapping):
        checks.reject("vocabularies", vocabularies, "`{layer_name: (old_tokens, new_tokens)}`")
    layers = [layer for layer in keras_private.all_layers(model) if layer.weights]
    entries = []
    for name, value in vocabularies.items():
        within = [
            x for layer in layers if layer.name == name for x in keras_private.all_layers(layer)
        ]
        if not within:
            names = [layer.name for layer in layers[1:]]
            raise ValueError(f"`vocabularies` names {name!r}, which is not among {names[:20]}.")
        owners = [layer for layer in within if layer_state.own_weights(layer)]
        entries.append(_entry(name, owners, value, lookups))
    return entries


def _entry(name: str, owners: list[Any], value: Any, lookups: Pairing) -> Entry:
    if value is None:
        return Entry(name, owners)
    parts = list(value) if isinstance(value, Sequence | np.ndarray) else [value]
    axis = parts.pop() if len(parts) > 1 and type(parts[-1]) is int else None
    if len(parts) == 1 and any(parts[0] is layer for layer in lookups.layers):
        number = lookups.layers.index(parts[0])
        old, new = lookups.old(number), lookups.ours[number]
        if old is None:
            raise ValueError(
                f"The checkpoint does not hold the vocabulary of {new.name!r}. For {name!r}, give "
                "`vocabularies` the pair `(old_tokens, new_tokens)`."
            )
        plan = renumbering.of_lookups(old, new)
        return Entry(name, owners, plan, (old.size, new.size), lookup=new, axis=axis)
    if len(parts) != 2 or any(isinstance(p, str) or not hasattr(p, "__iter__") for p in parts):
        checks.reject(f"vocabularies[{name!r}]", value, _FORMS)
    before, now = (_checked_tokens(name, tokens) for tokens in parts)
    move = renumbering.of_tokens(before, now)
    entry = Entry(name, owners, move, move.lengths, now, axis=axis)
    if not any(len(now) in weight.shape for weight in entry.weights):
        raise ValueError(
            f"The new vocabulary of {name!r} has {len(now)} tokens, and its weight has shape "
            f"{tuple(entry.weights[0].shape)}. Give one token for each row, also for the mask and "
            "for unknown tokens."
        )
    return entry


def _checked_tokens(name: str, tokens: Any) -> list[Hashable]:
    plain = tokens.tolist() if isinstance(tokens, np.ndarray) else list(tokens)
    if len(set(plain)) < len(plain):
        [(repeated, _)] = Counter(plain).most_common(1)
        raise ValueError(f"A vocabulary of {name!r} has the token {repeated!r} twice.")
    return list(plain)
