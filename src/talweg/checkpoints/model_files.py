"""Writing a model to a Keras file, and reading it back strictly."""

import warnings
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import keras
import numpy as np

from talweg._core import keras_private, keras_versions
from talweg.backend import native
from talweg.checkpoints import manifest as manifests
from talweg.checkpoints.manifest import Manifest, optimizer_of
from talweg.engine.base import RowAwareOptimizer
from talweg.engine.building import build_optimizer
from talweg.engine.storage import RATE_IS_LOADED

Writer = Callable[[Path], None]


def ready(model: Any, with_optimizer: bool) -> None:
    """Make sure that all the state exists, and is in the variables."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not model.built:
        raise ValueError(f"The model {model.name!r} is not built. Call it on a batch first.")
    keras_versions.sync_state(model)
    if with_optimizer:
        build_optimizer(model)


@contextmanager
def optimizers_hidden(model: Any) -> Iterator[None]:
    """Keras saves and loads every optimizer that it finds on a model or its layers."""
    hidden = [
        (vars(layer), name, value)
        for layer in keras_private.all_layers(model)
        for name, value in vars(layer).items()
        if isinstance(value, keras.optimizers.Optimizer) or name == "compiled"
    ]
    try:
        for attributes, name, _ in hidden:
            attributes[name] = False if name == "compiled" else None
        yield
    finally:
        for attributes, name, value in hidden:
            attributes[name] = value


def fingerprint(model: Any, with_optimizer: bool) -> list[int]:
    """Tells whether a model has changed since it was saved."""
    optimizer = optimizer_of(model) if with_optimizer else None
    variables = [*model.variables, *(optimizer.variables if optimizer else ())]
    named = optimizer.named_state() if isinstance(optimizer, RowAwareOptimizer) else {}
    checksums = [zlib.crc32(native.host_bytes(native.read(variable))) for variable in variables]
    return checksums + [zlib.crc32(np.asarray(value).tobytes()) for value in named.values()]


def writer(model: Any, with_optimizer: bool, progress: Any = None) -> Writer:
    """A function that writes the model as it is at the time of that call."""

    return lambda path: write(
        model, with_optimizer, manifests.describe(model, with_optimizer, progress), path
    )


def write(model: Any, with_optimizer: bool, manifest: Manifest, path: Path) -> None:
    with nullcontext() if with_optimizer else optimizers_hidden(model):
        (model.save if path.suffix == ".keras" else model.save_weights)(str(path))
    manifests.attach(manifest, path)


def _refuse(path: str, difference: str | None) -> None:
    if difference:
        raise ValueError(f"The checkpoint {path!r} does not fit the model: {difference}.")


def check_weights(model: Any, path: str) -> Manifest:
    manifest = manifests.read(path)
    _refuse(path, manifests.weight_difference(manifest, model))
    return manifest


def load_weights(model: Any, path: str) -> None:
    with optimizers_hidden(model):
        model.load_weights(path)


def load(model: Any, path: str, needs_optimizer: bool) -> Manifest:
    """Load weights, seeds, and the optimizer if both have one. All is checked beforehand."""
    ready(model, with_optimizer=False)
    manifest = check_weights(model, path)
    saved, compiled = manifest["optimizer"] is not None, optimizer_of(model) is not None
    if needs_optimizer and compiled and not saved:
        _refuse(path, "it has no optimizer state; `restore` loads weights alone")
    if needs_optimizer and saved and not compiled:
        _refuse(path, "it has optimizer state, and the model is not compiled")
    ready(model, with_optimizer=saved)
    _refuse(path, manifests.training_difference(manifest, model, saved and compiled))
    if saved and compiled:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", RATE_IS_LOADED)  # that is what a resume is for
            model.load_weights(path)
    else:
        load_weights(model, path)
    for variable, seed in zip(manifests.seed_variables(model), manifest["seeds"], strict=True):
        variable.assign(np.array(seed).astype(variable.dtype))  # the back ends' dtypes differ
    return manifest
