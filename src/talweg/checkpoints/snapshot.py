"""Saving a model as it was, from another thread, while training goes on."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import keras
import numpy as np

from talweg._core import keras_private
from talweg.checkpoints import manifest as manifests
from talweg.checkpoints import model_files
from talweg.engine.base import RowAwareOptimizer

Answer = tuple[Any, str, Callable[..., Any]]
"""An object, the name of one of its methods, and what is to stand in for that."""


def snapshot_writer(model: Any, progress: Any) -> model_files.Writer:
    """Ask each part of the model now what Keras will ask it when saving, and replay the answers."""
    manifest = manifests.describe(model, True, progress)
    answers: list[Answer] = []
    for part in _parts(model):
        if hasattr(part, "save_own_variables"):
            recorded = _Recording()
            part.save_own_variables(recorded)
            answers.append((part, "save_own_variables", recorded.replay))
        if hasattr(part, "get_compile_config"):
            answers.append(
                (part, "get_compile_config", partial(dict, part.get_compile_config() or {}))
            )

    def write(path: Path) -> None:
        with _answering_in_this_thread(answers):
            model_files.write(model, True, manifest, path)

    return write


class _Recording(dict[str, Any]):
    def __setitem__(self, key: str, value: Any) -> None:
        if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
            value = keras.ops.convert_to_numpy(value)
        is_view = isinstance(value, np.ndarray) and not value.flags.owndata
        super().__setitem__(key, value.copy() if is_view else value)

    def replay(self, store: Any) -> None:
        for key, value in self.items():
            store[key] = value


def _parts(model: Any) -> list[Any]:
    """The layers, and the optimizers and metrics that they hold."""
    parts = {id(layer): layer for layer in keras_private.all_layers(model)}
    pending = list(parts.values())
    while pending:
        owner = pending.pop()
        if isinstance(owner, RowAwareOptimizer):
            continue  # it stores the state of the optimizers that it holds
        for value in vars(owner).values():
            for part in value if isinstance(value, list | tuple) else (value,):
                is_part = isinstance(part, keras.optimizers.Optimizer | keras.metrics.Metric)
                if is_part and id(part) not in parts:
                    parts[id(part)] = part
                    pending.append(part)
    return list(parts.values())


@contextmanager
def _answering_in_this_thread(answers: list[Answer]) -> Iterator[None]:
    thread = threading.current_thread()

    def dispatch(original: Callable[..., Any], answer: Callable[..., Any], *arguments: Any) -> Any:
        return (answer if threading.current_thread() is thread else original)(*arguments)

    try:
        for part, name, answer in answers:
            part.__dict__[name] = partial(dispatch, getattr(part, name), answer)
        yield
    finally:
        for part, name, _ in answers:
            part.__dict__.pop(name, None)
