"""Turning raw ids into keys."""

import sys
from collections.abc import Iterable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from xxhash import xxh3_64_intdigest

Array: TypeAlias = np.ndarray[Any, Any]

_INTEGERS = (int, np.integer)


def keys(values: Any) -> Any:
    """Turn raw ids into the keys that `talweg.layers.KeyedEmbedding` takes.

    A key is 64 bits in two int32 words, the lower one first, because `fit` would cut a 64-bit
    integer short on JAX and torch, and neither has strings. An integer keeps its bits, so -1 and
    `2**64 - 1` are one key. Text is hashed in UTF-8 by XXH3-64, which will never change, so "7" and
    7 are two keys. An integer of more than 64 bits is hashed as its decimal text.

    Args:
        values: Integers, strings or bytes of any shape: a list, or an array or column of NumPy,
            pandas or Arrow. Within a `tf.data` pipeline, a dense or ragged tensor.

    Returns:
        An int32 array of shape `(*shape, 2)`, or for TensorFlow's tensor a tensor.

    Raises:
        ValueError: If a value is missing or a float, or if integers and text are mixed.

    Example:
        >>> talweg.keys([7, -1, 2**40]).tolist()
        [[7, 0], [-1, -1], [0, 256]]
        >>> talweg.keys([["ant", "bee", "cat"]]).shape
        (1, 3, 2)
    """
    if "tensorflow" in sys.modules:
        from talweg.backend.streams.tensorflow_keys import is_tensor, keys_of_tensor

        if is_tensor(values):
            return keys_of_tensor(values, keys)
    if np.ma.is_masked(values):
        _refuse(np.ma.masked)
    # From a list NumPy would make floats of -1 and 2**63, and strings of 7 and "a".
    array = np.asarray(values, None if hasattr(values, "__array__") else object)
    flat = array.ravel()
    bits = flat.astype("<u8") if array.dtype.kind in "iu" else _bits_of(flat)
    return bits.view("<i4").reshape(*array.shape, 2)


def _bits_of(array: Array) -> Array:
    if array.dtype.kind not in "OSUT" and array.size:
        # Among integers, pandas and Arrow turn a missing value into a NaN.
        _refuse(array[np.argmax(array != array)])
    items = array.tolist()
    kinds = set(map(type, items))
    if all(issubclass(kind, str) for kind in kinds):
        return _hashed(map(str.encode, items))
    for kind in kinds:
        if kind is bool or not issubclass(kind, (str, bytes, *_INTEGERS)):
            _refuse(next(item for item in items if type(item) is kind))
    are_integers = {issubclass(kind, _INTEGERS) for kind in kinds}
    if len(are_integers) > 1:
        examples = {isinstance(item, _INTEGERS): item for item in items}
        raise ValueError(
            "The ids mix integers and text, and 7 is another key than '7'. Convert them all to one "
            f"kind. Received: {examples[True]!r} and {examples[False]!r}"
        )
    if True in are_integers:
        return np.fromiter(map(_bits_of_integer, map(int, items)), "<u8")
    if kinds != {bytes}:
        items = [item.encode() if isinstance(item, str) else item for item in items]
    return _hashed(items)


def _hashed(texts: Iterable[bytes]) -> Array:
    return np.fromiter(map(xxh3_64_intdigest, texts), "<u8")


def _bits_of_integer(value: int) -> int:
    return value % 2**64 if -(2**63) <= value < 2**64 else xxh3_64_intdigest(b"%d" % value)


def _refuse(value: Any) -> NoReturn:
    is_float = isinstance(value, float | np.floating)
    if is_float and not np.isnan(value):
        cause = "A float is no id, as it may have rounded two ids to one. Read them as integers."
    elif is_float or value is None or type(value).__name__ in ("NAType", "MaskedConstant"):
        cause = "An id is missing. Fill it in, for example with the layer's `padding_key`."
    elif isinstance(value, list | tuple | np.ndarray):
        cause = "The lists of ids must have one length. Pad them with the layer's `padding_key`."
    else:
        cause = f"An id must be an integer, a string or bytes, not of type {type(value).__name__}."
    raise ValueError(f"{cause} Received: {value!r}")
