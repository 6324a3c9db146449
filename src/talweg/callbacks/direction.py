"""Whether a metric's name says that more is better."""

_LOWER = {
    "crossentropy", "divergence", "error", "false", "hinge", "logcosh", "loss", "mae", "mape",
    "mse", "msle", "perplexity", "poisson", "rmse",
}  # fmt: skip
_HIGHER = {
    "acc", "accuracy", "auc", "correlation", "f1", "fbeta", "iou", "io", "precision", "r2",
    "recall", "sensitivity", "similarity", "specificity", "true",
}  # fmt: skip


def mode_of(monitor: str) -> str:
    words = monitor.lower().split("_")
    lower, higher = not _LOWER.isdisjoint(words), not _HIGHER.isdisjoint(words)
    if words[-1] == "loss" or (lower and not higher):
        return "min"
    if higher and not lower:
        return "max"
    raise ValueError(
        f"The name does not say whether more is better: pass mode='min' or mode='max'. "
        f"Received: monitor={monitor!r}"
    )
