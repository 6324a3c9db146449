"""Putting a file of only what was trained onto its base model."""

import os
from contextlib import closing
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from talweg._core import checks
from talweg.checkpoints import lora
from talweg.checkpoints.capturing import ready
from talweg.checkpoints.loading import writing_from
from talweg.checkpoints.moving import assign
from talweg.checkpoints.pairing import Pairing
from talweg.checkpoints.walk import borrowed
from talweg.store.files import CheckpointError
from talweg.store.formats.contents import Contents
from talweg.store.formats.delta_file import Chain
from talweg.store.formats.hashing import digest_of
from talweg.store.formats.trained_file import SUFFIX, key_of

_CURE_OF_OTHER_IDS = "Or use `warm_start` on the checkpoint that the file was exported from"


def load_trained(model: Any, path: str | os.PathLike[str], check_base: bool = True) -> None:
    """Load a file from `ModelSaver.export(..., trained_only=True)` into its base model.

    Everything is checked before the first weight is written.

    Args:
        model: A model that is built as the saved one was, with the same frozen weights, and with
            LoRA enabled on the same layers. It need not be compiled.
        path: The file, on the local disk. Its name ends in `.trained.h5`.
        check_base: Whether to check that the weights which the file leaves out have the values
            that they had in training. Turn it off to load onto another base of the same shapes,
            such as one in another dtype.

    Raises:
        ValueError: If the file does not fit the model. The message names the weight.
        CheckpointError: If the file is missing or damaged.

    Example:
        >>> def base():
        ...     layer = keras.layers.Dense(8, kernel_initializer="ones")
        ...     model = keras.Sequential([keras.Input((8,)), layer])
        ...     layer.enable_lora(rank=2)
        ...     return model
        >>> tuned, fresh, x = base(), base(), np.ones((4, 8))
        >>> tuned.compile("adam", "mse")
        >>> history = tuned.fit(x, x, verbose=0)
        >>> saver = talweg.checkpoints.ModelSaver("run")
        >>> saver.export(saver.save_latest(tuned, 1), "lora.trained.h5", trained_only=True)
        >>> talweg.checkpoints.load_trained(fresh, "lora.trained.h5")
        >>> np.array_equal(fresh.predict(x, verbose=0), tuned.predict(x, verbose=0))
        True
    """
    checks.flag("check_base", check_base)
    ready(model, with_optimizer=False)
    file, weights = str(Path(path).expanduser()), model.weights
    with closing(_opened(file)) as chain:
        contents = chain.contents
        lookups = Pairing(model, contents, by_place=True)
        difference = lookups.difference(_CURE_OF_OTHER_IDS) or _form_difference(contents, model)
        if check_base and not difference:
            difference = _base_difference(contents, model)
        if difference:
            raise ValueError(f"The file {file!r} does not fit the model: {difference}.")
        lookups.complete(file)
        with writing_from(file):
            for place in (entry["place"] for entry in contents.details["trained"]):
                assign(weights[place], contents.lazily(key_of(place)), None)


def _opened(file: str) -> Chain:
    expected = f"a `{SUFFIX}` file from `export(..., trained_only=True)`"
    if not file.endswith(SUFFIX):
        checks.reject("path", file, expected)
    try:
        chain = Chain([Path(file)], thoroughly=True)
    except ValueError as error:
        raise CheckpointError(f"The file {file!r} cannot be loaded: {error}.") from error
    if "base" not in chain.contents.details:
        chain.close()
        checks.reject("path", file, expected)
    return chain


def _form_difference(contents: Contents, model: Any) -> str | None:
    trained, scales = {e["place"]: e for e in contents.details["trained"]}, lora.scales(model)
    pairs = zip_longest(contents.manifest["weights"], model.weights)
    for place, (shape, weight) in enumerate(pairs):
        entry = trained.get(place)
        if weight is None or shape != list(weight.shape):
            name = repr(entry["name"]) if entry else "a frozen weight"
            theirs = "no more weights" if shape is None else f"{name} of shape {tuple(shape)}"
            ours = (
                "no more" if weight is None else f"{weight.path!r} of shape {tuple(weight.shape)}"
            )
            return f"it has {theirs} where the model has {ours}"
        if entry and entry["lora_scale"] != scales.get(id(weight)):
            return (
                f"`lora_alpha / lora_rank` is {entry['lora_scale']} for its {entry['name']!r}, and "
                f"{scales.get(id(weight))} for the model's {weight.path!r}"
            )
    return None


def _base_difference(contents: Contents, model: Any) -> str | None:
    for digest, weight in zip(contents.details["base"], model.weights, strict=True):
        if digest and digest != digest_of(np.asarray(borrowed(weight))):
            return (
                f"it leaves out {weight.path!r}, which had other values in training. Load the same "
                "base weights first, or pass `check_base=False`"
            )
    return None
