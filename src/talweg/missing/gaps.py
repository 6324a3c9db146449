"""Finding gaps in labels, and filling them before any arithmetic sees them."""

from typing import Any, NamedTuple

import keras

from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, native


class Filled(NamedTuple):
    """Labels and predictions with harmless stand-ins, and which entries or samples are real."""

    labels: Tensor
    predictions: Tensor
    observed: Tensor


class _MaskReader(keras.losses.Loss):
    """Keras multiplies a loss by the mask of its prediction, so a loss of 1 gives that mask."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return y_true


_mask_reader = _MaskReader(name="mask", reduction="none", dtype="float32")


def mask_of(predictions: Tensor) -> Tensor:
    """The Keras mask as 0 and 1; a scalar 1 if there is none."""
    one = native.tensor(1.0)
    return _mask_reader(one, predictions) if keras.ops.is_tensor(predictions) else one


def converted(labels: Any, predictions: Any, dtype: str) -> tuple[Tensor, Tensor]:
    for name, value in (("y_true", labels), ("y_pred", predictions)):
        if isinstance(value, dict):
            raise ValueError(f"Give each output its own IgnoreMissing. Received: {name}={value!r}")

    def convert(x: Any) -> Tensor:
        return native.placed(native.tensor(x, dtype))

    return convert(labels), keras_private.with_logits(convert, predictions)


def observed_entries(labels: Tensor, *marks: float | None) -> Tensor:
    observed = native.isfinite(labels)
    for mark in marks:
        if mark is not None:
            observed = observed & (labels != native.cast_like(native.tensor(float(mark)), labels))
    return observed


def by_entry(labels: Tensor, predictions: Tensor, *marks: float | None, fill: float) -> Filled:
    """For labels that are shaped like the predictions, but for a last axis of length 1."""
    if len(labels.shape) == len(predictions.shape) - 1 and predictions.shape[-1] == 1:
        labels = labels[..., None]
    elif len(predictions.shape) == len(labels.shape) - 1 and labels.shape[-1] == 1:
        predictions = keras_private.with_logits(lambda x: x[..., None], predictions)
    sizes = zip(labels.shape[::-1], predictions.shape[::-1], strict=False)
    if len(labels.shape) != len(predictions.shape) or any(
        a is not None and b is not None and a != b for a, b in sizes
    ):
        raise ValueError(
            "Labels and predictions must have one shape. Received: "
            f"y_true of shape {tuple(labels.shape)}, y_pred of shape {tuple(predictions.shape)}"
        )
    observed = observed_entries(labels, *marks)
    return Filled(
        native.where(observed, labels, fill), _filled(predictions, observed, fill / 2), observed
    )


def by_sample(labels: Tensor, predictions: Tensor, *marks: float | None, axis: int) -> Filled:
    """For vectors along `axis`, or sparse labels; `observed` lacks that axis."""
    observed = observed_entries(labels, *marks)
    has_vectors = len(labels.shape) >= len(predictions.shape)
    if has_vectors:
        observed = native.total(native.cast_like(~observed, labels), [axis]) == 0
    spread = native.expand_dims(observed, axis)
    is_sparse = not has_vectors or labels.shape[axis] == 1
    labels = native.where(spread if has_vectors else observed, labels, 0.0 if is_sparse else 1.0)
    has_scores = len(predictions.shape) == len(spread.shape)
    return Filled(labels, _filled(predictions, spread if has_scores else observed, 0.5), observed)


def _filled(predictions: Tensor, observed: Tensor, value: float) -> Tensor:
    # A prediction without a label may be anything, and must not reach the gradient.
    return keras_private.with_logits(lambda x: native.where(observed, x, value), predictions)


def aligned(weight: Any, like: Tensor, axis: int = -1) -> Tensor:
    """A sample weight or mask, shaped to broadcast against `like` from the first axis on.

    With one axis too few, it is `axis` that is missing.
    """
    weight, rank = native.cast_like(native.placed(native.tensor(weight)), like), len(like.shape)
    while len(weight.shape) > rank and weight.shape[-1] == 1:
        weight = weight[..., 0]
    if len(weight.shape) > rank:
        raise ValueError(
            f"A sample weight or mask must fit values of shape {tuple(like.shape)}. "
            f"Received: shape={tuple(weight.shape)}"
        )
    if 0 < len(weight.shape) == rank - 1:
        return native.expand_dims(weight, axis)
    return weight[(..., *[None] * (rank - len(weight.shape)))] if len(weight.shape) else weight
