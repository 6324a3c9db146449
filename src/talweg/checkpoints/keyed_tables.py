"""Keeping each row of a keyed table with its key, in a warm start and in a mean of checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.notices import Notices
from talweg.checkpoints.moving import Move
from talweg.checkpoints.renumbering import Plan
from talweg.kernels import places
from talweg.keyed.blanks import BLANK_ROWS
from talweg.keyed.directory import digits_of, lost_rows, tallies_in
from talweg.keyed.eviction import Eviction
from talweg.keyed.rehashing import rehashed
from talweg.layers.keyed_embedding import KeyedEmbedding, keyed_layers
from talweg.store.formats.contents import Contents

_SHARED_ROWS = np.array([places.FALL_BACK_ROW, places.PADDING_ROW])


def _is_of_keyed_layer(contents: Contents, key: str) -> bool:
    """Its three weights are known by the integers that follow the table."""
    siblings = [f"{key.rpartition('/')[0]}/{number}" for number in (1, 2)]
    if not all(each in contents.arrays for each in siblings):
        return False
    held, tallies = map(contents.lazily, siblings)
    shapes = held.shape[1:], tallies.shape
    return held.dtype == "int32" and shapes == ((len(places.FIELDS),), (len(places.TALLIES), 2))


class KeyedMoves:
    """
    Args:
        keys: By the weights' `id`s, their arrays in the checkpoint.

    Attributes:
        plans: By the `id`s of the weights that are a keyed layer's, here or in the checkpoint.
    """

    def __init__(self, model: Any, contents: Contents, keys: Mapping[int, str]) -> None:
        self._model, self._contents = model, contents
        self._dropped: list[tuple[KeyedEmbedding, int]] = []
        reason = "only the checkpoint's layer is a `KeyedEmbedding`"
        self.plans: dict[int, Plan] = {
            weight: reason for weight, key in keys.items() if _is_of_keyed_layer(contents, key)
        }
        for layer in keyed_layers(model):
            if key := keys.get(id(layer.embeddings)):
                self.plans |= zip(map(id, layer.weights), self._plans_of(layer, key), strict=True)

    def _plans_of(self, layer: KeyedEmbedding, key: str) -> list[Plan]:
        """For its table, its places and its tallies."""
        contents, (table, directory, _) = self._contents, layer.weights
        if not _is_of_keyed_layer(contents, key):
            return ["the checkpoint's layer does not say whose its rows are"] * 3
        shape, group = contents.lazily(key).shape, key.rpartition("/")[0]
        if shape[1:] != (layer.output_dim,):
            return [f"the checkpoint's table has shape {shape}, and the model's {table.shape}"] * 3
        if shape == tuple(table.shape):
            return [None] * 3
        held, steps = contents.arrays[f"{group}/1"], tallies_in(contents.arrays[f"{group}/2"])
        old, new = rehashed(held, steps[places.STEPS], layer.capacity)
        self._dropped.append((layer, int(np.count_nonzero(held[:, places.COUNT] > 0)) - len(old)))
        old_shared = shape[0] - BLANK_ROWS - len(_SHARED_ROWS) + _SHARED_ROWS
        rows = np.append(old, old_shared), np.append(new, layer.capacity + _SHARED_ROWS)
        lengths = len(held), directory.shape[0]
        return [Move(*rows, (shape[0], table.shape[0])), Move(old, new, lengths), None]

    def before_loading(self) -> None:
        """What no saved key moves into has to be clean."""
        for layer, _ in self._dropped:
            layer._evict(list(optimizers_of(self._model).values()), Eviction(0, None, None, "idle"))
            layer._directory.places.assign(np.zeros(layer._directory.places.shape, "int32"))

    def after_loading(self) -> None:
        for layer, dropped in self._dropped:
            tallies = layer._directory.read_tallies()
            tallies[places.EVICTED] += dropped
            layer._directory.tallies.assign(digits_of(tallies))
            if dropped:
                Notices().warn(
                    f"{layer.name!r} has no room for {dropped:,} of the checkpoint's keys, which "
                    f"were idle longest, and are evicted. Its capacity is {layer.capacity:,}."
                )


def check_same_keys(model: Any, others: Sequence[Any], paths: tuple[str, str]) -> None:
    """`others` are another checkpoint's values of the model's weights."""
    by_weight = dict(zip(map(id, model.weights), others, strict=True))
    for layer in keyed_layers(model):
        ours, theirs = layer._directory.on_host(), by_weight[id(layer._directory.places)]
        if differing := len(np.union1d(lost_rows(ours, theirs), lost_rows(theirs, ours))):
            raise ValueError(
                f"{differing:,} rows of {layer.name!r} do not have the same keys in {paths[0]!r} "
                f"and {paths[1]!r}, so a mean would mix them. For an average that follows the "
                "keys, train with `MovingAverage` or `SWA`."
            )
