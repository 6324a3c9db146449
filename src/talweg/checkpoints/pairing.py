"""A model's lookups beside those of a checkpoint."""

from dataclasses import replace
from typing import Any

import keras
import numpy as np

from talweg._core.notices import Notices
from talweg.checkpoints import walk
from talweg.checkpoints.lookups import INDEXING, Lookup, lookup_layers, worker_of
from talweg.checkpoints.matching import matching_layers
from talweg.checkpoints.older_lookups import OlderLookups
from talweg.store.formats.contents import Contents


class Pairing:
    """
    Args:
        by_place: Whether the weights are loaded by their places, whatever their layers' names.

    Attributes:
        layers: The model's lookups.
        ours: What each of them does. One that has no vocabulary yet counts as having the saved one.
        saved: The checkpoint's lookups.
        pairs: From a place in `ours` to that in `saved`, for each that has one.
    """

    def __init__(self, model: Any, contents: Contents, by_place: bool) -> None:
        self.layers = lookup_layers(model)
        self.ours, self.saved, self.pairs = list[Lookup](), list[Lookup](), dict[int, int]()
        self._unrecorded, self._empty = list[str](), list[int]()
        if not self.layers:
            return
        outline = walk.outline(model, self.layers)
        self.ours = [Lookup.of(each, outline.groups.get(id(each), "")) for each in self.layers]
        records = contents.details.get("lookups", [])
        self.saved = [Lookup.from_record(entry, contents.arrays) for entry in records]
        names = contents.layer_names | {each.group: each.name for each in self.saved}
        matches = matching_layers(outline.layer_names, names)
        is_alike = {each.group for each in self.ours} == {each.group for each in self.saved}
        if by_place and is_alike:
            matches = {}
        taken = set(matches.values())
        groups = [matches.get(o.group, None if o.group in taken else o.group) for o in self.ours]
        if records:
            places = {each.group: place for place, each in enumerate(self.saved) if each.group}
            self.pairs = {n: places[group] for n, group in enumerate(groups) if group in places}
        else:
            self._pair_with_older(contents, groups)
        for number, place in self.pairs.items():
            if _can_take(self.layers[number], self.ours[number], self.saved[place]):
                self.ours[number] = replace(self.ours[number], text=self.saved[place].text)
                self._empty.append(number)

    def _pair_with_older(self, contents: Contents, groups: list[str | None]) -> None:
        older = OlderLookups(contents)
        for number, group in enumerate(groups):
            if group is None or group not in contents.layer_names:
                continue
            if old := older.at(group, self.layers[number], self.ours[number]):
                self.pairs[number] = len(self.saved)
                self.saved.append(old)
            else:
                self._unrecorded.append(self.ours[number].name)

    def old(self, number: int) -> Lookup | None:
        return self.saved[self.pairs[number]] if number in self.pairs else None

    def change_of(self, number: int) -> str | None:
        old = self.old(number)
        return self.ours[number].change_since(old) if old else None

    def difference(self, cure: str) -> str | None:
        """Why the rows cannot be loaded where they are, if so."""
        change = next(filter(None, map(self.change_of, self.pairs)), None)
        return change and (
            f"{change}. Build that layer as it was; one that is not adapted gets the saved "
            f"vocabulary from the load. {cure}"
        )

    def complete(self, path: str) -> None:
        """Give the empty layers their vocabularies, and warn of those that cannot be checked."""
        if self._unrecorded:
            Notices().warn(
                f"{path!r} is from an earlier release, and does not hold the vocabulary of "
                f"{self._unrecorded}. Its rows are right only if each token has kept its id. If "
                "not, pass `warm_start` the old tokens in `vocabularies=`."
            )
        for number in self._empty:
            _give(worker_of(self.layers[number]), self.ours[number].tokens)


def _can_take(layer: Any, ours: Lookup, saved: Lookup) -> bool:
    """Whether the layer is not adapted yet, and needs nothing but the saved tokens."""
    inner = worker_of(layer)
    if ours.kind != saved.kind or ours.text.tobytes() != b"[]" or not saved.tokens:
        return False
    if isinstance(inner, INDEXING):
        return inner.output_mode != "tf_idf" and saved.size <= (inner.max_tokens or saved.size)
    return isinstance(inner, keras.layers.Discretization)


def _give(layer: Any, tokens: list[Any]) -> None:
    if isinstance(layer, keras.layers.Discretization):
        layer.bin_boundaries = tokens
    elif isinstance(layer, keras.layers.StringLookup):
        layer.set_vocabulary(np.array([t.encode(errors="surrogateescape") for t in tokens], object))
    else:
        layer.set_vocabulary(tokens)
