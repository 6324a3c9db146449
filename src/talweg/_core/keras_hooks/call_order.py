"""Watching in which order a layer calls those within it, in a trace that changes no weight."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.patches import _replacing

_Arguments = tuple[Any, dict[str, Any]]


def first_calls(layer: Any) -> dict[int, int]:
    """By `id`, the rank of each layer that it calls. Empty if its `call` cannot be traced."""
    for arguments, keywords in _known_arguments(layer):
        ranks: dict[int, int] = {}
        # A user's `call` can fail in any way on inputs that are only guessed.
        with suppress(Exception), ExitStack() as patched:
            for inner in keras_private.all_layers(layer)[1:]:
                for name in ("call", "quantized_call"):
                    noting = _noting(getattr(inner, name), id(inner), ranks)
                    patched.enter_context(_replacing(inner, name, noting))
            # The layer's own method would skip `call` if it has a `compute_output_shape`.
            keras.Operation.compute_output_spec(layer, *arguments, **keywords)
            return ranks
    return {}


def _noting(method: Callable[..., Any], key: int, ranks: dict[int, int]) -> Callable[..., Any]:
    @wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        ranks.setdefault(key, len(ranks))
        return method(*arguments, **keywords)

    return call


def _known_arguments(layer: Any) -> Iterator[_Arguments]:
    """Those of a call on an `Input`; then the shapes of its build, whose dtypes Keras forgets."""
    for node in layer._inbound_nodes[:1]:
        yield node.arguments.args, node.arguments.kwargs
    config = layer.get_build_config() or {}
    shapes = config.get("shapes_dict", config)
    for dtype in ("float32", "int32") if shapes else ():
        inputs = {name.removesuffix("_shape"): _tensors(s, dtype) for name, s in shapes.items()}
        yield ((), inputs) if len(inputs) > 1 else (list(inputs.values()), {})


def _tensors(shapes: Any, dtype: str) -> Any:
    """In plain containers: JAX refuses those in which Keras keeps the shapes."""
    if isinstance(shapes, Mapping):
        return {key: _tensors(each, dtype) for key, each in shapes.items()}
    if not isinstance(shapes, list | tuple):
        return shapes
    if all(isinstance(size, int | None) for size in shapes):
        with suppress(ValueError):  # a build config of the layer's own may hold any numbers
            return keras.KerasTensor(tuple(shapes), dtype)
    return [_tensors(each, dtype) for each in shapes]
