"""What Keras's own config and assets tell of the lookups in a file of release 0.2 or before."""

import json
from collections import defaultdict
from dataclasses import replace
from typing import Any

import keras

from talweg.checkpoints.lookups import INDEXING, Lookup, plain, tokens_as_text, worker_of
from talweg.store.formats.contents import MEMBERS, Contents

_CONFIG = f"{MEMBERS}config.json"


class OlderLookups:
    def __init__(self, contents: Contents) -> None:
        self._contents, self._configs = contents, defaultdict[str, list[dict[str, Any]]](list)
        if _CONFIG in contents.arrays:
            json.loads(contents.arrays[_CONFIG].tobytes(), object_hook=self._note)

    def _note(self, entry: dict[str, Any]) -> dict[str, Any]:
        if "output_mode" in entry and entry not in self._configs[str(entry.get("name"))]:
            self._configs[str(entry.get("name"))].append(entry)
        return entry

    def at(self, group: str, layer: Any, ours: Lookup) -> Lookup | None:
        """The saved counterpart of a layer, or None if the file lacks its tokens.

        A setting that the file lacks is taken to be the layer's.
        """
        configs = self._configs[self._contents.layer_names[group]]
        config = configs[0] if len(configs) == 1 else {}

        def argument(name: str, default: Any = None) -> Any:
            return plain(keras.saving.deserialize_keras_object(config.get(name, default)))

        old = replace(ours, settings={n: argument(n, x) for n, x in ours.settings.items()})
        if ours.kind == "hash":
            return old
        if ours.kind == "bins":
            edges = argument("bin_boundaries")
            return edges and replace(old, text=tokens_as_text([float(each) for each in edges]))
        if not isinstance(inner := worker_of(layer), INDEXING):
            return None
        if isinstance(tokens := argument("vocabulary"), list):
            unknown = argument("oov_token", inner.oov_token)
            special = [unknown if isinstance(row, tuple) else row for row in old.special_rows]
            has_special = tokens[: len(special)] == special
            return replace(old, text=tokens_as_text(tokens[len(special) * has_special :]))
        asset = f"{MEMBERS}assets/{group.removesuffix('vars')}vocabulary.txt"
        if asset not in self._contents.arrays:
            return None
        text = self._contents.arrays[asset].tobytes().decode(errors="surrogateescape")
        lines = text.split("\n")[len(old.special_rows) :]
        if "\n".join(lines) == "\n".join(map(str, ours.tokens)):  # a token may hold a line break
            return old
        is_numeric = isinstance(inner, keras.layers.IntegerLookup)
        return replace(
            old, text=tokens_as_text(list(map(int, lines)) if is_numeric else list(lines))
        )
