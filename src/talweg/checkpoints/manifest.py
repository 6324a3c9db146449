"""What a checkpoint holds beyond Keras's format: seeds, and the shape of its state."""

import base64
import json
import zipfile
import zlib
from itertools import zip_longest
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import keras

from talweg.backend import Variable
from talweg.wrappers.nesting import unwrapped

Manifest: TypeAlias = dict[str, Any]


def optimizer_of(model: Any) -> Any:
    return getattr(model, "optimizer", None)


def seed_variables(model: Any) -> list[Variable]:
    others = {id(variable) for variable in (*model.weights, *model.metrics_variables)}
    return [variable for variable in model.variables if id(variable) not in others]


def describe(model: Any, with_optimizer: bool, progress: Any = None) -> Manifest:
    optimizer = optimizer_of(model) if with_optimizer else None
    return {
        "version": 1,
        "weights": [list(weight.shape) for weight in model.weights],
        "seeds": [variable.numpy().tolist() for variable in seed_variables(model)],
        "optimizer": optimizer and _describe_optimizer(optimizer),
        "progress": progress,
    }


def _describe_optimizer(optimizer: Any) -> dict[str, Any]:
    return {
        "classes": [keras.saving.get_registered_name(type(o)) for o in unwrapped(optimizer)],
        "shapes": [list(variable.shape) for variable in optimizer.variables],
    }


def weight_difference(manifest: Manifest, model: Any) -> str | None:
    return _shape_difference("model", manifest["weights"], model.weights)


def training_difference(manifest: Manifest, model: Any, with_optimizer: bool) -> str | None:
    """How the seeds and the optimizer differ from the model's, if they do."""
    if len(manifest["seeds"]) != len(seed_variables(model)):
        counts = len(manifest["seeds"]), len(seed_variables(model))
        return "it has {} seed generators, and the model has {}".format(*counts)
    if not with_optimizer:
        return None
    saved, optimizer = manifest["optimizer"], optimizer_of(model)
    classes = _describe_optimizer(optimizer)["classes"]
    if saved["classes"] != classes:
        return f"its optimizer is {saved['classes']}, and the model's is {classes}"
    return _shape_difference("optimizer", saved["shapes"], optimizer.variables)


def _shape_difference(owner: str, shapes: list[list[int]], variables: list[Variable]) -> str | None:
    for shape, variable in zip_longest(shapes, variables):
        if variable is None:
            return f"it has {len(shapes)} {owner} variables, and the {owner} has {len(variables)}"
        if shape != list(variable.shape):
            held = "nothing" if shape is None else f"shape {tuple(shape)}"
            return f"it has {held} for {variable.path!r}, of shape {tuple(variable.shape)}"
    return None


def attach(manifest: Manifest, path: Path) -> None:
    text = base64.b64encode(zlib.compress(json.dumps(manifest).encode()))
    if path.suffix != ".keras":
        with h5py.File(path, "a") as file:
            file.attrs["talweg"] = text.decode()
        return
    if len(text) >= 2**16:
        raise ValueError(
            f"The model's {len(manifest['seeds'])} seed generators do not fit a `.keras` "
            'checkpoint. Use `save_format="weights"`.'
        )
    # Not as a member: Keras would take that for an asset, and unpack the whole file to load it.
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = text


def read(path: str) -> Manifest:
    if path.endswith(".keras"):
        with zipfile.ZipFile(path) as archive:
            text = archive.comment
    else:
        with h5py.File(path, "r") as file:
            text = file.attrs["talweg"]
    return dict(json.loads(zlib.decompress(base64.b64decode(text))))
