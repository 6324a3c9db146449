"""A checkpoint without what only training needs, so that Keras alone can load it."""

import json
from collections.abc import Callable
from typing import Any

from talweg.store.formats.contents import MEMBERS, OWN, Contents, LazyArrays, json_array

_CONFIG = f"{MEMBERS}config.json"
_EMBEDDING = {"module": "keras.layers", "class_name": "Embedding", "registered_name": None}


def for_inference(contents: Contents, warn: Callable[[str], None]) -> Contents:
    folders = (group.removesuffix("vars") for group in _optimizers(contents))
    dropped = (OWN, "optimizer/", *folders)  # the second for talweg 0.1, which describes none
    keys = [k for k in contents.arrays if k.startswith(MEMBERS) or not k.startswith(dropped)]
    names = {g: name for g, name in contents.layer_names.items() if not g.startswith(dropped)}
    config = _CONFIG in keys and _plain_config(contents.arrays[_CONFIG].tobytes(), warn)
    arrays = LazyArrays(keys, lambda k: json_array(config) if k == _CONFIG else contents.lazily(k))
    return Contents(arrays, names, contents.manifest | {"optimizer": None})


def has_averages_aside(contents: Contents) -> bool:
    """Whether an optimizer kept averages that were not swapped into the model."""
    return any(
        weight is None and role == "swapped" and not contents.arrays[f"{group}/{place}"]
        for group, description in _optimizers(contents).items()
        for place, (weight, role) in enumerate(description["owners"])
    )


def _optimizers(contents: Contents) -> dict[str, dict[str, Any]]:
    """Their descriptions, by their groups in the file.

    Keras files an optimizer under whichever attribute it reaches it by first. So it is known by
    its variables: a count that is no weight, and then the shapes that were described.
    """
    weights = set(contents.details.get("weights", ()))
    found: dict[str, dict[str, Any]] = {}
    for key in contents.arrays:
        group, _, name = key.rpartition("/")
        if name != "0" or key in weights or contents.lazily(key).dtype.kind not in "iu":
            continue
        for description in contents.details.get("optimizers", {}).values():
            shapes = {f"{group}/{place}": s for place, s in enumerate(description["shapes"])}
            if all(_has_shape(contents, *each) for each in shapes.items()):
                found[group] = max(found.get(group, description), description, key=_size)
    return found


def _has_shape(contents: Contents, key: str, shape: list[int]) -> bool:
    return key in contents.arrays and list(contents.lazily(key).shape) == shape


def _size(description: dict[str, Any]) -> int:
    return len(description["shapes"])


def _plain_config(text: bytes, warn: Callable[[str], None]) -> Any:
    """Uncompiled, and with Keras's own classes where they predict the same."""

    def plain(entry: dict[str, Any]) -> Any:
        entry.pop("compile_config", None)
        if entry.get("registered_name") == "talweg>InChunks":
            return entry["config"]["initializer"]
        is_table = entry.get("registered_name") == "talweg>SparseEmbedding"
        return entry | _EMBEDDING if is_table else entry

    def note(entry: dict[str, Any]) -> None:
        is_function = entry.get("class_name") == "function"
        name = str(entry.get("config" if is_function else "registered_name"))
        if name.startswith("talweg>") or str(entry.get("module")).startswith("talweg."):
            needed.add(name.removeprefix("talweg>"))

    config, needed = json.loads(text, object_hook=plain), set[str]()
    json.loads(json.dumps(config), object_hook=note)  # only now: a compile config has some too
    if needed:
        warn(
            f"The exported model holds talweg's {', '.join(sorted(needed))}, so it loads only "
            "after `import talweg`."
        )
    return config
