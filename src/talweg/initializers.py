"""Initializers for tables that fill much of the memory."""

import math
from collections.abc import Iterator
from typing import Any, Self

import keras
import numpy as np
from keras import initializers

from talweg._core import checks, memory
from talweg._core.memory import Array
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native, processes

__all__ = ["InChunks"]

_ENTRIES_AT_ONCE = 2**21
_OF_WHOLE_MATRICES = (initializers.Orthogonal, initializers.Identity, initializers.STFT)


@register
class InChunks(initializers.Initializer):
    """Fills a weight a few rows at a time, so that building it takes no memory but its own.

    Keras's random initializers need three to four times the size of their weight. With this one
    around them, the entries have the same distribution, but other values. Under a JAX
    distribution, each process draws only its own rows.

    Args:
        initializer: An initializer that draws each entry by itself, or the name of one. Each chunk
            gets a seed of its own, which follows from the initializer's.

    Example:
        >>> initializer = talweg.initializers.InChunks("uniform")
        >>> layer = keras.layers.Embedding(100_000, 32, initializer)
        >>> tuple(layer(np.array([7])).shape)
        (1, 32)
    """

    def __init__(self, initializer: Any) -> None:
        self.initializer = initializers.get(initializer)
        is_array = np.ndim(getattr(self.initializer, "value", 0)) > 0
        if initializer is None or is_array or isinstance(self.initializer, _OF_WHOLE_MATRICES):
            checks.reject("initializer", initializer, "one that draws each entry by itself")

    def __call__(self, shape: Any, dtype: str | None = None, layout: Any = None) -> Tensor:
        shape, dtype = tuple(shape), keras.backend.standardize_dtype(dtype)
        if layout is not None and shape:
            return processes.laid_out(shape, dtype, layout, self._fill_shards)
        if math.prod(shape) <= _ENTRIES_AT_ONCE:
            return self.initializer(shape, dtype=dtype)
        with native.eagerly():
            result = keras.Variable("zeros", shape, dtype, trainable=False, name="chunks")
            with memory.assigning(result) as rows:
                for start, chunk in self._chunks(shape, dtype, [range(len(rows))]):
                    rows[start : start + len(chunk)] = chunk[: len(rows) - start]
            return native.read(result)

    def _fill_shards(self, result: Variable) -> Array:
        """With the values of one device. Returns some that all processes must agree on."""
        shape = tuple(result.shape)
        with memory.assigning_own_shards(result) as shards:
            spans = [range(start[0], start[0] + len(shard)) for start, shard in shards]
            for top, chunk in self._chunks(shape, result.dtype, [range(1), *spans]):
                if top == 0:
                    first_row: Array = chunk[0].copy()
                for (start, shard), span in zip(shards, spans, strict=True):
                    first, end = max(top, span.start), min(top + len(chunk), span.stop)
                    own = [slice(at, at + n) for at, n in zip(start, shard.shape, strict=True)]
                    if first < end:
                        values = chunk[first - top : end - top, *own[1:]]
                        shard[first - span.start : end - span.start] = values
        return first_row

    def _chunks(
        self, shape: tuple[int, ...], dtype: str, wanted: list[range]
    ) -> Iterator[tuple[int, Array]]:
        """Those that have any of the wanted rows, each with the number of its first."""
        if math.prod(shape) <= _ENTRIES_AT_ONCE:
            yield 0, memory.on_host(native.tensor(self.initializer(shape, dtype=dtype), dtype))
            return
        own_shape = (max(_ENTRIES_AT_ONCE // math.prod(shape[1:]), 1), *shape[1:])
        starts, first = range(0, shape[0], own_shape[0]), None
        for start, draw in zip(starts, self._draws(shape, own_shape), strict=False):
            if not any(span.start < start + own_shape[0] and start < span.stop for span in wanted):
                continue
            chunk = memory.on_host(native.tensor(draw(own_shape, dtype=dtype), dtype))
            if first is None:
                first = chunk
            elif start == starts[1] and np.array_equal(chunk, first) and (first != first[0]).any():
                raise ValueError(
                    "`InChunks` would repeat rows, as this initializer gives the same values at "
                    "each call. Have it take a `seed`, which its `get_config` returns. "
                    f"Received: initializer={self.initializer!r}"
                )
            yield start, chunk

    def _draws(self, shape: tuple[int, ...], own_shape: tuple[int, ...]) -> Iterator[Any]:
        """An initializer for each chunk."""
        given = self.initializer
        cls, config = type(given), given.get_config() if hasattr(given, "get_config") else {}
        if isinstance(given, initializers.VarianceScaling):  # whose spread depends on the shape
            cls, config = (
                initializers.VarianceScaling,
                initializers.VarianceScaling.get_config(given),
            )
            config["scale"] *= _fan(given, own_shape) / _fan(given, shape)
        seed = getattr(given, "seed", None)
        if isinstance(seed, keras.random.SeedGenerator):
            seed = int(keras.random.randint((), 0, 2**30, seed=seed))
        seeds = np.random.default_rng(seed if seed is None else abs(seed))
        while True:
            own = {"seed": int(seeds.integers(2**30))}
            yield cls.from_config(config | own) if "seed" in config else given

    def get_config(self) -> dict[str, Any]:
        return {"initializer": initializers.serialize(self.initializer)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(initializers.deserialize(config["initializer"]))


def _fan(initializer: Any, shape: tuple[int, ...]) -> float:
    """What Keras divides the variance by."""
    if any(getattr(initializer, name, None) for name in ("input_axes", "output_axes")):
        checks.reject("initializer", initializer, "one without `input_axes` and `output_axes`")
    field, (inputs, outputs) = math.prod(shape[:-2]), (shape * 2)[-2:]
    fans = {"fan_in": inputs, "fan_out": outputs, "fan_avg": (inputs + outputs) / 2}
    return field * fans[initializer.mode]
