"""Carrying a table's rows over to one that has grown, or whose tokens have moved."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np

from talweg._core import checks, memory
from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable
from talweg.engine.state import rounding
from talweg.store.formats.contents import Array
from talweg.store.formats.pieces import AnyArray, Pieces, pieces_of, spans_of

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Move:
    """Along `axis`, whose `lengths` are the old and the new one. The old places rise."""

    old_places: Array | slice
    new_places: Array | slice
    lengths: tuple[int, int]
    axis: int = 0

    @classmethod
    def of_growth(cls, old: int, new: int) -> Self:
        return cls(slice(old), slice(old), (old, new))

    def fits(self, old: Shape, new: Shape) -> bool:
        axis = self.axis
        if len(old) != len(new) or axis >= len(old) or (old[axis], new[axis]) != self.lengths:
            return False
        return old[:axis] + old[axis + 1 :] == new[:axis] + new[axis + 1 :]

    def write(self, rows: slice, old: Array, new: Array) -> None:
        """`old` are those `rows` of the old array."""
        if self.axis:
            source, target = old.swapaxes(0, self.axis), new[rows].swapaxes(0, self.axis)
            target[self.new_places] = source[self.old_places]
        elif isinstance(self.new_places, slice):
            new[rows] = old
        else:
            span = slice(*np.searchsorted(np.asarray(self.old_places), [rows.start, rows.stop]))
            new[self.new_places[span]] = old[np.asarray(self.old_places)[span] - rows.start]

    def count(self) -> int:
        return self.lengths[0] if isinstance(self.old_places, slice) else len(self.old_places)


class Source(NamedTuple):
    """The array that a weight comes from; without a `move`, whole."""

    key: str
    move: Move | None


def assign(variable: Variable, saved: AnyArray, move: Move | None) -> None:
    if not (move or memory.is_worth_it(variable)):
        variable.assign(rounding.converted(np.asarray(saved), variable.dtype))
        return
    with memory.assigning(variable) as target:
        if not move and isinstance(saved, Pieces) and saved.dtype == target.dtype:
            for rows in spans_of(saved):
                saved.fill(target[rows], rows.start)
            return
        for rows, piece in pieces_of(saved):
            values = rounding.converted(piece, variable.dtype)
            (move or Move.of_growth(len(saved), len(saved))).write(rows, values, target)


class Vocabulary:
    def __init__(self, layer_name: str, old_tokens: Sequence[Any], new_tokens: Sequence[Any]):
        self._layer_name, self._lengths = layer_name, (len(old_tokens), len(new_tokens))
        old, new = (_places(layer_name, tokens) for tokens in (old_tokens, new_tokens))
        shared = [token for token in old if token in new]
        self._places = [np.array([places[t] for t in shared], "int64") for places in (old, new)]

    @property
    def new_length(self) -> int:
        return self._lengths[1]

    def move(self, old: Shape, new: Shape) -> Move | None:
        """Along the first axis that has one entry for each token. An output layer's is its last."""
        for axis, length in enumerate(new[: len(old)]):
            move = Move(self._places[0], self._places[1], self._lengths, axis)
            if move.fits(old, new):
                return move
            if length == self.new_length and old[axis] != self._lengths[0] and old != new:
                raise ValueError(
                    f"The old vocabulary of {self._layer_name!r} has {self._lengths[0]} tokens, "
                    f"and the checkpoint's weight has shape {old}. Give one token for each row."
                )
        if self.new_length in new and old == new:
            raise ValueError(
                f"The vocabularies of {self._layer_name!r} have {self._lengths} tokens, and its "
                f"weight has shape {new} in both the checkpoint and the model."
            )
        return None


def _places(layer_name: str, tokens: Sequence[Any]) -> dict[Any, int]:
    plain = tokens.tolist() if isinstance(tokens, np.ndarray) else list(tokens)
    places = {token: place for place, token in enumerate(plain)}
    if len(places) < len(plain):
        [(repeated, _)] = Counter(plain).most_common(1)
        raise ValueError(f"A vocabulary of {layer_name!r} has the token {repeated!r} twice.")
    return places


def checked_vocabularies(
    model: Any, vocabularies: Mapping[str, tuple[Sequence[Any], Sequence[Any]]]
) -> dict[int, Vocabulary]:
    """By the `id`s of the weights of the layers that they are for."""
    if not isinstance(vocabularies, Mapping):
        checks.reject("vocabularies", vocabularies, "`{layer_name: (old_tokens, new_tokens)}`")
    layers = [layer for layer in keras_private.all_layers(model) if layer.weights]
    found: dict[int, Vocabulary] = {}
    for name, pair in vocabularies.items():
        weights = [weight for layer in layers if layer.name == name for weight in layer.weights]
        if not weights:
            names = [layer.name for layer in layers[1:]]
            raise ValueError(f"`vocabularies` names {name!r}, which is not among {names[:20]}.")
        if len(pair) != 2 or any(isinstance(tokens, str | int) for tokens in pair):
            checks.reject(f"vocabularies[{name!r}]", pair, "a pair `(old_tokens, new_tokens)`")
        vocabulary = Vocabulary(name, *pair)
        if not any(vocabulary.new_length in weight.shape for weight in weights):
            raise ValueError(
                f"The new vocabulary of {name!r} has {vocabulary.new_length} tokens, and its "
                f"weight has shape {tuple(weights[0].shape)}. Give one token for each row, also "
                "for the mask and for unknown tokens."
            )
        found |= dict.fromkeys(map(id, weights), vocabulary)
    return found
