"""Losses for labels with gaps."""

from typing import Any, Self

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.serialization import constructor_config, deserialized, register
from talweg.backend import Tensor, native
from talweg.missing import gaps, kinds
from talweg.missing.kinds import Kind

__all__ = ["IgnoreMissing"]


@register
class IgnoreMissing(keras.losses.Loss):
    """Computes a loss on the observed labels alone.

    A label that is NaN or infinite counts as missing. An element-wise loss, such as the squared
    error, ignores the single entries that are missing. A loss over a vector, or one with sparse
    labels, ignores each sample that has a gap. A batch without any label has the loss 0 and the
    gradient 0.

    Sample weights and Keras masks work as usual. In a model with several outputs, give each output
    its own `IgnoreMissing`.

    Args:
        loss: A Keras loss, as an instance, a name or a function.
        granularity: What a gap removes, which you must say for a loss of your own. Pass "element"
            if the loss treats each entry alone and alike. Pass "sample" to ignore every sample that
            has a gap.
        missing_value: A number that also marks a gap, such as -1 for integer labels.
        reduction: One of Keras's reductions, or "auto" for that of `loss`. A mean is taken over the
            observed labels only.
        name: The name of the loss. The default is that of `loss`.
        dtype: The dtype of the loss. The default is that of `loss`.

    Example:
        The two observed labels have the squared errors 1 and 9.

        >>> loss = talweg.losses.IgnoreMissing("mse")
        >>> float(loss([1.0, np.nan, 3.0], [0.0, 0.0, 0.0]))
        5.0
    """

    def __init__(
        self,
        loss: Any,
        granularity: str | None = None,
        missing_value: float | None = None,
        reduction: str | None = "auto",
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        loss = keras.losses.get(loss) if isinstance(loss, str) else loss
        if not callable(loss) or isinstance(loss, type):
            raise TypeError(f"`loss` must be an instance, a name or a function. Received: {loss!r}")
        is_instance = isinstance(loss, keras.losses.Loss)
        if reduction == "auto":
            reduction = loss.reduction if is_instance else "sum_over_batch_size"
        super().__init__(
            name=name or (loss.name if is_instance else getattr(loss, "__name__", "").strip("<>")),
            reduction=reduction,
            dtype=dtype or (loss.dtype if is_instance else None),
        )
        self.loss = loss
        self.granularity = granularity
        self.missing_value = (
            None if missing_value is None else checks.finite("missing_value", missing_value)
        )
        self._unreduced = loss.call if is_instance else loss
        self._kind = kinds.kind_of(loss, granularity)
        self._is_stock = kinds.keras_name(loss) is not None
        options = kinds.options_of(loss)
        self._axis = options.get("axis", None if self._kind is Kind.OVERLAP else -1)
        self._marks = (self.missing_value, options.get("ignore_class"))

    def __call__(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> Tensor:
        mask = gaps.mask_of(y_pred)
        values, observed = self._values(*gaps.converted(y_true, y_pred, self.dtype))
        values = native.tensor(values, "float64" if self.dtype == "float64" else "float32")
        axis = self._axis if self._kind is Kind.ELEMENT else -1
        if len(mask.shape):
            observed = observed & (gaps.aligned(mask, values, axis) > 0)
        counts = weights = native.cast_like(observed, values)
        values = native.where(observed, values, 0.0)
        if sample_weight is not None:
            weights = native.where(observed, gaps.aligned(sample_weight, values, axis), 0.0)
            values = values * weights
        return native.tensor(self._reduced(values, counts, weights), self.dtype)

    def call(self, y_true: Any, y_pred: Any) -> Tensor:
        """The loss of each sample, over its observed labels; 0 if it has none."""
        values, observed = self._values(*gaps.converted(y_true, y_pred, self.dtype))
        return self._per_sample(
            native.where(observed, values, 0.0), native.cast_like(observed, values)
        )

    def _values(self, labels: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The loss of each entry or sample, and which of them count."""
        if self._kind is Kind.ELEMENT:
            labels, predictions, observed = gaps.by_entry(
                labels, predictions, *self._marks, fill=1.0
            )
            return self._of_each_entry(labels, predictions), observed
        if self._kind is Kind.OVERLAP:
            labels, predictions, observed = gaps.by_entry(
                labels, predictions, *self._marks, fill=0.0
            )
            axes = [self._axis] if isinstance(self._axis, int) else self._axis
            observed = native.total(native.cast_like(observed, labels), axes) > 0
            return self._unreduced(labels, predictions), observed
        labels, predictions, observed = gaps.by_sample(
            labels, predictions, *self._marks, axis=self._axis
        )
        values = self._unreduced(labels, predictions)
        if len(values.shape) == len(observed.shape) + 1 and values.shape[-1] == 1:
            values = values[..., 0]
        if len(values.shape) > len(observed.shape) or len(values.shape) == 0 < len(observed.shape):
            raise ValueError(
                f"{self.loss!r} must return one value a sample. "
                f"Received: shape={tuple(values.shape)}"
            )
        reduced_axes = list(range(len(values.shape), len(observed.shape)))
        return values, native.total(native.cast_like(~observed, values), reduced_axes) == 0

    def _of_each_entry(self, labels: Tensor, predictions: Tensor) -> Tensor:
        if not self._is_stock:
            values = self._unreduced(labels, predictions)
            if len(values.shape) == len(labels.shape):
                return values
        # Along an axis of length 1, the loss's own mean leaves each entry as it is.
        values = self._unreduced(
            native.expand_dims(labels, self._axis),
            keras_private.with_logits(lambda x: native.expand_dims(x, self._axis), predictions),
        )
        if len(values.shape) != len(labels.shape):
            raise ValueError(
                f"{self.loss!r} may reduce the last axis, and no other. For labels of shape "
                f"{(*labels.shape, 1)} it returned shape {tuple(values.shape)}."
            )
        return values

    def _per_sample(self, values: Tensor, counts: Tensor) -> Tensor:
        if self._kind is not Kind.ELEMENT:
            return values
        return _ratio(native.total(values, [self._axis]), native.total(counts, [self._axis]))

    def _reduced(self, values: Tensor, counts: Tensor, weights: Tensor) -> Tensor:
        if self.reduction in (None, "none"):
            return self._per_sample(values, counts)
        if self.reduction == "sum":
            return native.total(self._per_sample(values, counts))
        divisor = native.total(weights if self.reduction == "mean_with_sample_weight" else counts)
        return _ratio(native.total(values), divisor) / native.summed_replicas()

    def get_config(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=keras.losses.Loss)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**deserialized(config))


def _ratio(total: Tensor, count: Tensor) -> Tensor:
    return total / native.where(count != 0, count, 1.0)
