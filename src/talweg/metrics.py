"""Metrics for labels with gaps."""

from typing import Any, Self

import keras

from talweg._core import checks, keras_versions
from talweg._core.keras_hooks import keras_private
from talweg._core.serialization import constructor_config, deserialized, register_as
from talweg.backend import Tensor, native
from talweg.missing import gaps, kinds
from talweg.missing.kinds import Kind

__all__ = ["IgnoreMissing"]


def _accuracy_for(labels: Tensor, predictions: Tensor) -> Any:
    """The function that `compile` means by "accuracy"."""
    if predictions.shape[-1] == 1 or len(predictions.shape) == 1:
        return keras.metrics.binary_accuracy
    if len(labels.shape) < len(predictions.shape) or labels.shape[-1] == 1:
        return keras.metrics.sparse_categorical_accuracy
    return keras.metrics.categorical_accuracy


@register_as("IgnoreMissingMetric")
class IgnoreMissing(keras.metrics.Metric):
    """Computes a metric on the observed labels alone.

    A label that is NaN or infinite counts as missing. An element-wise metric, such as the absolute
    error, ignores the single entries that are missing. A metric over a vector, or one with sparse
    labels, ignores each sample that has a gap. The result for an epoch does not depend on how the
    gaps fall across its batches.

    Args:
        metric: A Keras metric, as an instance, a name or a function. A metric of your own must
            honour `sample_weight`, which is 0 at each gap.
        granularity: What a gap removes, which you must say for a metric of your own. Pass "element"
            if the metric treats each entry alone and alike. Pass "sample" to ignore every sample
            that has a gap.
        missing_value: A number that also marks a gap, such as -1 for integer labels.
        name: The name in the logs. The default is that of `metric`.
        dtype: The dtype of the metric. The default is that of `metric`.

    Example:
        The three observed labels have the absolute errors 1, 2 and 6.

        >>> metric = talweg.metrics.IgnoreMissing("mae")
        >>> metric.update_state(np.array([[1.0, np.nan], [2.0, 6.0]]), np.zeros((2, 2)))
        >>> round(float(metric.result()), 2)
        3.0
    """

    def __init__(
        self,
        metric: Any,
        granularity: str | None = None,
        missing_value: float | None = None,
        name: str | None = None,
        dtype: Any = None,
    ) -> None:
        given_name, source = (metric if isinstance(metric, str) else None), metric
        by_shape = given_name is not None and given_name.lower() in ("accuracy", "acc")
        if by_shape:
            source = keras.metrics.categorical_accuracy
        elif given_name is not None:
            source = keras.metrics.get(given_name)
        if not callable(source) or isinstance(source, type | keras.losses.Loss):
            raise TypeError(
                f"`metric` must be a metric instance, a name or a function. Received: {metric!r}"
            )
        kind = kinds.kind_of(source, None if by_shape else granularity)
        if kind is Kind.OVERLAP:
            raise ValueError(
                f"{metric!r} of a whole epoch is no mean over batches. Use `BinaryIoU`."
            )
        inner = source
        if not isinstance(source, keras.metrics.Metric):
            function = (lambda t, p: _accuracy_for(t, p)(t, p)) if by_shape else source
            given_name = given_name or getattr(source, "__name__", "metric").strip("<>")
            inner = keras.metrics.MeanMetricWrapper(function, name=given_name, dtype=dtype)
        super().__init__(name=name or given_name or inner.name, dtype=dtype or inner.dtype)
        self.metric = metric
        self.granularity = granularity
        self.missing_value = (
            None if missing_value is None else checks.finite("missing_value", missing_value)
        )
        self._inner, self._kind = inner, kind
        options = kinds.options_of(source)
        self._axis, self._class_id = options.get("axis", -1), options.get("class_id")
        keras_private.copy_direction(keras.metrics.Accuracy() if by_shape else inner, self)

    def update_state(self, y_true: Any, y_pred: Any, sample_weight: Any = None) -> None:
        mask = gaps.mask_of(y_pred)
        dtype = "float64" if self.dtype == "float64" else "float32"
        labels, predictions = gaps.converted(y_true, y_pred, dtype)
        by_entry = self._kind in (Kind.ELEMENT, Kind.COLUMNS)
        if by_entry or (len(predictions.shape) == 1 == len(labels.shape) and self._is_accuracy()):
            filled = gaps.by_entry(labels, predictions, self.missing_value, fill=1.0)
            by_entry = True
        else:
            filled = gaps.by_sample(labels, predictions, self.missing_value, axis=self._axis)
        weights = native.cast_like(filled.observed, labels)
        weights = weights * gaps.aligned(mask, weights)
        if sample_weight is not None:
            weights = native.where(weights > 0, gaps.aligned(sample_weight, weights), 0.0)
        arrange = self._as_entries if by_entry else self._as_samples
        labels, predictions, weights = arrange(filled.labels, filled.predictions, weights)
        if sample_weight is None:
            weights = keras.ops.cast(weights, self._inner.dtype)  # IoU counts in integers
        keras_versions.update_metric(self._inner, labels, predictions, weights)

    def _is_accuracy(self) -> bool:
        return isinstance(self.metric, str) and self.metric.lower() in ("accuracy", "acc")

    def _as_entries(self, labels: Tensor, predictions: Tensor, weights: Tensor) -> list[Tensor]:
        """One row for each entry; or for each sample, where columns are kept apart."""
        has_columns = self._kind is Kind.COLUMNS and len(labels.shape) > 1
        shape = (-1, predictions.shape[-1] if has_columns else 1)
        weights = native.reshape(weights, shape)
        if self._class_id is not None or self._kind is not Kind.COLUMNS:
            weights = weights[:, self._class_id or 0]
        return [native.reshape(labels, shape), _reshaped(predictions, shape), weights]

    def _as_samples(self, labels: Tensor, predictions: Tensor, weights: Tensor) -> list[Tensor]:
        if self._kind is Kind.CORRELATION:
            # A weight of 0 would not remove the NaN of a constant stand-in.
            ramp = native.cast_like(
                keras.ops.cumsum(keras.ops.ones_like(labels), self._axis), labels
            )
            counts = native.expand_dims(weights != 0, self._axis)
            labels, predictions = (native.where(counts, x, ramp) for x in (labels, predictions))
        if self._axis != -1:
            return [labels, predictions, weights]
        # One row for each sample: Keras would average within each sequence first.
        rank = len(weights.shape)
        rows = [_reshaped(x, (-1, *x.shape[rank:])) for x in (labels, predictions)]
        return [*rows, native.reshape(weights, (-1,))]

    def result(self) -> Tensor:
        return self._inner.result()

    def reset_state(self) -> None:
        self._inner.reset_state()

    def get_config(self) -> dict[str, Any]:
        return constructor_config(self, stop_at=keras.metrics.Metric)

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**deserialized(config))


def _reshaped(x: Tensor, shape: tuple[int, ...]) -> Tensor:
    return keras_private.with_logits(lambda tensor: native.reshape(tensor, shape), x)
