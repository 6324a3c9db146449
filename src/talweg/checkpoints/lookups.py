"""The layers that decide which row an id gets, and what a checkpoint records of them."""

import json
import weakref
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import inf
from typing import Any, Self

import keras
import numpy as np

from talweg._core.keras_hooks import keras_private, patches
from talweg.store.formats.contents import OWN, Array, json_array

INDEXING = keras.layers.StringLookup, keras.layers.IntegerLookup
_HASHING = keras.layers.Hashing, keras.layers.HashedCrossing
_OF_KERAS = (*INDEXING, *_HASHING, keras.layers.TextVectorization, keras.layers.Discretization)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "tokens": {"mask_token": None, "num_oov_indices": 0, "oov_method": "floormod", "salt": None},
    "hash": {"num_bins": None, "mask_value": None, "salt": None},
    "bins": {},
}

# A layer gets a new table with each vocabulary, so a long one is read out only once.
_TOKENS_BY_TABLE: "weakref.WeakKeyDictionary[Any, Array]" = weakref.WeakKeyDictionary()
_ASSETS_BY_TABLE: "weakref.WeakKeyDictionary[Any, dict[str, bytes]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Lookup:
    """What one such layer does with its input.

    Attributes:
        group: Its group in Keras's weights file.
        kind: "tokens", "bins" or "hash".
        settings: Its arguments that have a part in that.
        text: Its tokens without the special ones, or its bins' boundaries, as JSON.
    """

    name: str
    group: str
    kind: str
    settings: dict[str, Any]
    text: Array

    @classmethod
    def of(cls, layer: Any, group: str) -> Self:
        inner, kind = worker_of(layer), "tokens"
        if isinstance(layer, _HASHING):
            kind, text = "hash", json_array([])
        elif isinstance(layer, keras.layers.Discretization):
            boundaries = () if layer.bin_boundaries is None else layer.bin_boundaries
            kind, text = "bins", json_array([float(each) for each in boundaries])
        else:
            text = _text_of_table(inner) if isinstance(inner, INDEXING) else _text_of_hub(layer)
        defaults = _DEFAULTS[kind] | {"output_mode": "int"}
        is_keras = isinstance(layer, _OF_KERAS)  # a tokenizer's `mask_token` is in its vocabulary
        settings = {n: getattr(inner, n, x) if is_keras else x for n, x in defaults.items()}
        return cls(layer.name, group, kind, plain(settings), text)

    @classmethod
    def from_record(cls, entry: Mapping[str, Any], arrays: Mapping[str, Array]) -> Self:
        text = arrays[entry["tokens"]]
        return cls(entry["name"], entry["group"], entry["kind"], entry["settings"], text)

    def record(self, number: int, arrays: dict[str, Array]) -> dict[str, Any]:
        """Adds its tokens to `arrays`, where a delta leaves them out unless they have changed."""
        arrays[key := f"{OWN}tokens_{number}"] = self.text
        described = {"name": self.name, "group": self.group, "kind": self.kind}
        return described | {"settings": self.settings, "tokens": key}

    @cached_property
    def tokens(self) -> list[Any]:
        return list(json.loads(self.text.tobytes()))

    @property
    def gives_ids(self) -> bool:
        """If not, it gives one column for each id."""
        return bool(self.settings["output_mode"] == "int")

    @property
    def special_rows(self) -> list[Hashable]:
        """Those of the mask and of unknown tokens, which come first."""
        if self.kind != "tokens":
            return []
        mask, count = self.settings["mask_token"], self.settings["num_oov_indices"]
        hashing = str([self.settings["oov_method"], self.settings["salt"]]) if count > 1 else None
        unknown: list[Hashable] = [("unknown", each, count, hashing) for each in range(count)]
        return [mask, *unknown] if mask is not None and self.gives_ids else unknown

    @cached_property
    def rows(self) -> list[Hashable]:
        """For each row, what it stands for. A hash has no such list."""
        if self.kind == "bins":
            return list(pairwise([-inf, *self.tokens, inf]))
        return [*self.special_rows, *self.tokens]

    @property
    def size(self) -> int:
        return int(self.settings["num_bins"]) if self.kind == "hash" else len(self.rows)

    def numbers_like(self, other: "Lookup") -> bool:
        if self.kind == other.kind == "hash":
            return all(self.settings[name] == other.settings[name] for name in _DEFAULTS["hash"])
        is_alike = (self.kind, self.special_rows) == (other.kind, other.special_rows)
        return is_alike and np.array_equal(self.text, other.text)

    def change_since(self, old: "Lookup") -> str | None:
        """None if each old row has kept its meaning, as it has if tokens were only added."""
        if self.numbers_like(old):
            return None
        layer = f"the layer {self.name!r}"
        if self.kind != old.kind:
            return f"{layer} numbered by {old.kind}, and now does so by {self.kind}"
        if self.kind != "hash":
            if self.rows[: old.size] == old.rows:
                return None
            for row in range(len(old.special_rows), old.size):
                if row >= self.size or self.rows[row] != old.rows[row]:
                    token = old.rows[row]
                    now = f"row {self.rows.index(token)}" if token in self.rows else "none"
                    noun = "bin" if self.kind == "bins" else "token"
                    return f"{layer} gave the {noun} {token!r} row {row}, and now gives it {now}"
        name = next(name for name, x in self.settings.items() if x != old.settings[name])
        return f"{layer} had {name}={old.settings[name]!r}, and now has {self.settings[name]!r}"


def lookup_layers(model: Any) -> list[Any]:
    found = [each for each in keras_private.all_layers(model) if _is_lookup(each)]
    within = {id(worker_of(layer)) for layer in found if worker_of(layer) is not layer}
    return [layer for layer in found if id(layer) not in within]


def worker_of(layer: Any) -> Any:
    """The layer itself, or the lookup that does the work of a `TextVectorization`."""
    if not isinstance(layer, keras.layers.TextVectorization):
        return layer
    return next(each for each in keras_private.child_layers(layer) if isinstance(each, INDEXING))


@contextmanager
def reusing_assets(layers: list[Any]) -> Iterator[None]:
    """Keras would list each vocabulary anew for each `.keras` file, in seconds for a long one."""
    with ExitStack() as hooks:
        for layer in map(worker_of, layers):
            if type(layer) in INDEXING:  # a subclass may have other assets
                files = _ASSETS_BY_TABLE.setdefault(keras_private.lookup_table(layer), {})
                hooks.enter_context(patches.reusing_assets(layer, files))
        yield


def _is_lookup(layer: Any) -> bool:
    return isinstance(layer, _OF_KERAS) or (
        any(
            c.__name__ == "Tokenizer" and c.__module__.startswith("keras_hub")
            for c in type(layer).__mro__
        )
        and any(getattr(layer, name, None) is not None for name in ("vocabulary", "proto"))
    )


def _text_of_table(layer: Any) -> Array:
    table = keras_private.lookup_table(layer)
    if table not in _TOKENS_BY_TABLE:
        tokens = []
        if int(table.size()):  # `get_vocabulary` is slower, and fails on bytes that are no text
            keys, values = (each.numpy() for each in table.export())
            found, ids = (values, keys) if layer.invert else (keys, values)
            tokens = found[np.argsort(ids)].tolist()
        _TOKENS_BY_TABLE[table] = tokens_as_text(tokens)
    return _TOKENS_BY_TABLE[table]


def _text_of_hub(tokenizer: Any) -> Array:
    ids = getattr(tokenizer, "vocabulary", None)
    if not isinstance(ids, Mapping):
        return tokens_as_text(list(tokenizer.get_vocabulary()))
    by_id = {place: token for token, place in ids.items()}
    return tokens_as_text([by_id.get(place) for place in range(max(by_id) + 1)])


def tokens_as_text(tokens: list[Any]) -> Array:
    return np.frombuffer(json.dumps(tokens, default=_for_json).encode(), "uint8")


def plain(value: Any) -> Any:
    """As it comes back from a file."""
    return json.loads(json.dumps(value, default=_for_json))


def _for_json(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return np.asarray(value).tolist()
