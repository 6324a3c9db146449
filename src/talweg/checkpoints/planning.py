"""Deciding how a warm start moves each weight's rows, so that no token gets another's."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private, layer_state
from talweg._core.notices import Notices
from talweg.checkpoints import renumbering
from talweg.checkpoints.feeds import COLUMNS, UNCLEAR, Feed, Feeds
from talweg.checkpoints.lookups import Lookup
from talweg.checkpoints.moving import Move, Shape
from talweg.checkpoints.pairing import Pairing
from talweg.checkpoints.renumbering import Plan
from talweg.checkpoints.vocabularies import (
    Vocabularies,
    along,
    axis_of_ids,
    checked_entries,
    has_room,
)
from talweg.layers import SampledSoftmax
from talweg.store.formats.contents import Contents


class Planner:
    """
    Attributes:
        left_in_part: By its path, why some rows of a weight that moves are left.
    """

    def __init__(self, model: Any, contents: Contents, vocabularies: Vocabularies) -> None:
        self._contents, self._layers = contents, keras_private.all_layers(model)
        self.lookups = Pairing(model, contents, by_place=False)
        self._entries = checked_entries(model, vocabularies, self.lookups)
        self._feeds = Feeds(model, self.lookups.layers)
        self._named: set[int] = set()
        self._weights = model.weights
        self._renumberings: dict[tuple[int, int], Plan] = {}
        self.left_in_part: dict[str, str] = {}

    def plans(self, keys: Mapping[int, str]) -> dict[int, Plan]:
        """By the weights' `id`s, as `keys` has their arrays in the checkpoint."""
        saved = {weight: self._contents.lazily(key).shape for weight, key in keys.items()}
        weights = [weight for weight in self._weights if id(weight) in keys]
        plans = {w: plan for e in self._entries for w, plan in e.plans(saved, self._feeds).items()}
        self._named = set(plans)
        for weight in filter(self._feeds.direct, weights):
            given = plans.get(id(weight))
            is_of_outputs = isinstance(given, Move) and given.axis and weight.name == "kernel"
            if id(weight) in self._named and not is_of_outputs:
                continue
            found = self._by_graph(weight, keys[id(weight)], saved[id(weight)])
            is_twofold = given and found
            plans[id(weight)] = (
                "its tokens have moved on both axes" if is_twofold else given or found
            )
        for layer in self._layers:
            if isinstance(layer, SampledSoftmax) and any(
                plans.get(id(w)) for w in layer.embedding.weights
            ):
                own = map(id, layer_state.own_weights(layer))
                plans |= dict.fromkeys(own, "it follows from the layer's own `frequencies`")
        for number in self.lookups.pairs:
            if change := self.lookups.change_of(number):
                self._check_all_follow(number, change, weights, saved, plans)
        return plans

    def _by_graph(self, weight: Any, key: str, saved: Shape) -> Plan:
        pairs = self._with_saved_feeds(self._feeds.direct(weight), key)
        parts = [(old, new, self._renumbering(old.lookup, new.lookup)) for old, new in pairs]
        if not parts or len(saved) != len(weight.shape):
            return None
        plans = [plan for _, _, plan in parts]
        reason = next((plan for plan in plans if isinstance(plan, str)), None)
        if parts[0][1].form == COLUMNS:
            plan = renumbering.of_columns(parts, (saved[0], weight.shape[0]))
            if reason and isinstance(plan, Move) and plan.count():
                self.left_in_part[weight.path] = f"some of its rows, as {reason}"
                return plan
            return reason or plan
        if not reason and not all(_is_same(plans[0], plan) for plan in plans[1:]):
            names = [self.lookups.ours[new.lookup].name for _, new in pairs]
            raise ValueError(
                f"The layers {names} all feed {weight.path!r}, and do not agree on where its rows "
                "have gone. Say which to follow with `vocabularies={layer_name: lookup}`."
            )
        return reason or along(plans[0], axis_of_ids(weight), saved, weight)

    def _with_saved_feeds(self, ours: list[Feed], key: str) -> list[tuple[Feed, Feed]]:
        """A lookup is known by the weight that it fed: its name and place may be another's now."""
        recorded = [Feed(*each) for each in self._contents.details.get("feeds", {}).get(key, ())]
        by_lookup, pairs = {feed.lookup: feed for feed in recorded}, self.lookups.pairs
        if len(by_lookup) == len(recorded) and all(pairs.get(f.lookup) in by_lookup for f in ours):
            return [(by_lookup[pairs[feed.lookup]], feed) for feed in ours]
        if len(recorded) == len(ours):
            return list(zip(recorded, ours, strict=True))
        found, growth = [], 0  # the columns are taken to have had the same order
        for feed in sorted(ours, key=lambda feed: feed.start):
            if old := self.lookups.old(feed.lookup):
                width = (
                    old.size if feed.width == self.lookups.ours[feed.lookup].size else feed.width
                )
                found.append(
                    (Feed(pairs[feed.lookup], feed.form, feed.start - growth, width), feed)
                )
                growth += feed.width - width
        return found

    def _renumbering(self, old: int, new: int) -> Plan:
        if (old, new) not in self._renumberings:
            lookups = self.lookups
            changes = map(lookups.change_of, sorted(self._feeds.upstream[new]))
            if change := next(filter(None, changes), None):
                plan: Plan = f"{lookups.ours[new].name!r} is given other ids: {change}"
            else:
                plan = renumbering.of_lookups(lookups.saved[old], lookups.ours[new])
            self._renumberings[old, new] = plan
        return self._renumberings[old, new]

    def _check_all_follow(
        self,
        number: int,
        change: str,
        weights: list[Any],
        saved: Mapping[int, Shape],
        plans: dict[int, Plan],
    ) -> None:
        """Refuse if the graph leaves open which weights a changed lookup feeds."""
        lookup = self.lookups.ours[number]
        sizes = self.lookups.saved[self.lookups.pairs[number]].size, lookup.size
        suspects = [
            weight
            for weight in weights
            if [f.form for f in self._feeds.of_weights[id(weight)] if f.lookup == number]
            == [UNCLEAR]
            and any(
                has_room(pair, sizes) for pair in zip(saved[id(weight)], weight.shape, strict=False)
            )
        ]
        fed = {feed.lookup for weight in weights for feed in self._feeds.direct(weight)}
        if lookup.gives_ids and (number in fed or any(map(_is_table, suspects))):
            suspects = list(filter(_is_table, suspects))
        unnamed = [weight for weight in suspects if id(weight) not in self._named]
        if unnamed and not self._is_settled(lookup, suspects, unnamed):
            raise ValueError(
                f"Since the checkpoint was saved, {change}. The model's graph does not show which "
                f"of {self._owners(unnamed)[:8]} it feeds. Name those that it does, as in "
                "`vocabularies={layer_name: lookup}`, with the layer itself as `lookup`. A layer "
                "whose rows stay where they are takes None."
            )
        whole = {id(w) for w in weights if saved[id(w)] == tuple(w.shape) and not plans.get(id(w))}
        self._warn_of_look_alikes(lookup, change, whole - self._named)

    def _is_settled(self, lookup: Lookup, suspects: list[Any], unnamed: list[Any]) -> bool:
        """Whether `vocabularies` speaks of this lookup, or of a matrix that it may feed."""
        if any(entry.is_about(lookup) for entry in self._entries):
            return True
        listed = {id(w) for entry in self._entries if not entry.lookup for w in entry.weights}
        are_tables = lookup.gives_ids and any(map(_is_table, unnamed))
        return not are_tables and any(id(weight) in listed for weight in suspects)

    def _warn_of_look_alikes(self, lookup: Lookup, change: str, whole: set[int]) -> None:
        """No graph shows that labels go through the lookup, or that a weight copies a table."""

        def has_entry_for_each(layer: Any, weight: Any) -> bool:
            if isinstance(layer, keras.layers.Dense):
                return id(layer) not in self._feeds.hidden and weight.shape[-1] == lookup.size
            return weight.shape[0] == lookup.size and not self._feeds.direct(weight)

        names = [
            layer.name
            for layer in self._layers
            for weight in layer_state.own_weights(layer)
            if id(weight) in whole and len(weight.shape) == 2 and has_entry_for_each(layer, weight)
        ]
        if names:
            Notices().warn(
                f"The layers {names} are loaded as they are, and have as many entries as there are "
                f"tokens; but {change}. If they follow it, pass `vocabularies={{layer_name: "
                "lookup}`, and if not, `vocabularies={layer_name: None}`."
            )

    def _owners(self, weights: list[Any]) -> list[str]:
        wanted = set(map(id, weights))
        return [x.name for x in self._layers if wanted & set(map(id, layer_state.own_weights(x)))]


def _is_table(weight: Any) -> bool:
    return bool(weight.name == "embeddings")


def _is_same(first: Plan, second: Plan) -> bool:
    if not (isinstance(first, Move) and isinstance(second, Move)):
        return first is second
    one, other = (np.array([move.old_places, move.new_places]) for move in (first, second))
    return np.array_equal(one, other)
