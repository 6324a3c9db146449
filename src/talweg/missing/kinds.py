"""What a gap means for each loss and metric that Keras exports."""

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any

import keras

from talweg._core import checks, keras_versions


class Kind(Enum):
    ELEMENT = auto()  # the same function of each entry
    COLUMNS = auto()  # counts or sums for each column, which take a weight for each entry
    SAMPLE = auto()  # needs a sample's whole vector, or its one sparse label
    CORRELATION = auto()  # as SAMPLE, but undefined for a constant vector
    OVERLAP = auto()  # sums of products, to which a pair of zeros adds nothing


# Names are in lower case and without underscores, to cover both classes and functions.
_NAMES = {
    Kind.ELEMENT: """accuracy binaryaccuracy binarycrossentropy binaryfocalcrossentropy binaryiou
        hinge huber iou logcosh logcosherror meanabsoluteerror meanabsolutepercentageerror meaniou
        meansquarederror meansquaredlogarithmicerror poisson rootmeansquarederror squaredhinge""",
    Kind.COLUMNS: """auc f1score falsenegatives falsepositives fbetascore precision
        precisionatrecall r2score recall recallatprecision sensitivityatspecificity
        specificityatsensitivity truenegatives truepositives""",
    Kind.SAMPLE: """categoricalaccuracy categoricalcrossentropy categoricalfocalcrossentropy
        categoricalgeneralizedcrossentropy categoricalhinge cosinesimilarity kldivergence onehotiou
        onehotmeaniou sparsecategoricalaccuracy sparsecategoricalcrossentropy
        sparsecategoricalfocalcrossentropy sparsetopkcategoricalaccuracy topkcategoricalaccuracy""",
    Kind.CORRELATION: "concordancecorrelation pearsoncorrelation",
    Kind.OVERLAP: "dice tversky",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_REFUSED = {
    "circle": "it compares samples with each other; drop the unlabelled ones from the data",
    "ctc": "a gap inside a label sequence has no meaning; leave the sample out by its weight",
    "mean": "it takes values, not labels and predictions",
    "sum": "it takes values, not labels and predictions",
}
_GRANULARITIES = {"element": Kind.ELEMENT, "sample": Kind.SAMPLE}


def keras_name(wrapped: Any) -> str | None:
    """None unless it is exactly one of Keras's own: a subclass may compute anything."""
    source = wrapped if hasattr(wrapped, "__name__") else type(wrapped)
    name: str = source.__name__
    is_stock = any(
        getattr(module, name, None) is source for module in (keras.losses, keras.metrics)
    )
    return name.lower().replace("_", "") if is_stock else None


def options_of(wrapped: Any) -> Mapping[str, Any]:
    """The arguments of one of Keras's own loss or metric objects."""
    is_known = keras_name(wrapped) in _KINDS and hasattr(wrapped, "get_config")
    return keras_versions.arguments_of(wrapped) if is_known else {}


def kind_of(wrapped: Any, granularity: str | None) -> Kind:
    name = keras_name(wrapped) or ""
    if name in _REFUSED:
        raise ValueError(f"IgnoreMissing cannot wrap {wrapped!r}: {_REFUSED[name]}.")
    if granularity is not None:
        checks.choice("granularity", granularity, list(_GRANULARITIES))
    if name not in _KINDS:
        if granularity is None:
            raise ValueError(
                f"IgnoreMissing cannot tell what a gap means for {wrapped!r}. Pass "
                "granularity='element' if it treats each entry alone and alike, or "
                "granularity='sample' to ignore every sample that has a gap."
            )
        return _GRANULARITIES[granularity]
    kind, options = _KINDS[name], options_of(wrapped)
    compares_entries = (
        options.get("top_k") is not None
        or options.get("threshold", 0) is None
        or not (options.get("sparse_y_true", True) and options.get("sparse_y_pred", True))
    )
    kind = Kind.SAMPLE if compares_entries else kind
    if granularity not in (
        None,
        "sample" if kind in (Kind.SAMPLE, Kind.CORRELATION) else "element",
    ):
        checks.reject("granularity", granularity, f"left out for {wrapped!r}, which has the other")
    return kind
