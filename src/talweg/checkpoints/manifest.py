"""What every checkpoint holds beyond Keras's format: seeds, and the shape of its state."""

from itertools import zip_longest
from typing import Any

import keras

from talweg._core.keras_hooks.held_optimizers import optimizer_of
from talweg.backend import Variable
from talweg.store.formats.contents import Manifest as Manifest
from talweg.wrappers.nesting import unwrapped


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


def classes_of(optimizer: Any) -> list[str]:
    # A class that has taken another's place, with the same state, keeps that one's name here.
    return [
        vars(cls).get("_name_in_checkpoints") or keras.saving.get_registered_name(cls)
        for cls in map(type, unwrapped(optimizer))
    ]


def _describe_optimizer(optimizer: Any) -> dict[str, Any]:
    shapes = [list(variable.shape) for variable in optimizer.variables]
    return {"classes": classes_of(optimizer), "shapes": shapes}


def seed_difference(manifest: Manifest, model: Any) -> str | None:
    saved, held = len(manifest["seeds"]), len(seed_variables(model))
    return None if saved == held else f"it has {saved} seed generators, and the model has {held}"


def optimizer_difference(manifest: Manifest, model: Any) -> str | None:
    saved, optimizer = manifest["optimizer"], optimizer_of(model)
    if saved["classes"] != classes_of(optimizer):
        return f"its optimizer is {saved['classes']}, and the model's is {classes_of(optimizer)}"
    return shape_difference("optimizer", saved["shapes"], optimizer.variables)


def shape_difference(owner: str, shapes: list[list[int]], variables: list[Variable]) -> str | None:
    for shape, variable in zip_longest(shapes, variables):
        if variable is None:
            return f"it has {len(shapes)} {owner} variables, and the {owner} has {len(variables)}"
        if shape != list(variable.shape):
            held = "nothing" if shape is None else f"shape {tuple(shape)}"
            return f"it has {held} for {variable.path!r}, of shape {tuple(variable.shape)}"
    return None
