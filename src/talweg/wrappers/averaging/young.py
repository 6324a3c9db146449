"""Pointing out an average that has not had the time to forget how it began."""

import math

from talweg.backend import native
from talweg.engine.chain.rate import as_float
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.averaging.swa import SWA

_LARGEST_SHARE = 0.1
_EARLY = 0.1  # of a run; the weights of a later update are no longer the untrained ones
_ADVISED_SHARE = 0.01


def warn_if_young(optimizer: AveragedOptimizerWrapper) -> None:
    """For one whose averages are in the model at the end of a run."""
    if not (optimizer.swapped and optimizer._is_linear()):
        return
    now, start = optimizer._stage.now(), optimizer._stage.updates_at_start
    updates, oldest = int(now) - start, optimizer._oldest_update(start)
    if oldest is None or not 0 <= oldest - start <= round(_EARLY * updates):
        return
    share = 1 - as_float(optimizer.share(native.zeros_like(now) + oldest, now, "float32"))
    if round(share, 2) <= _LARGEST_SHARE:
        return
    initial = "the zeros" if optimizer.starts_at_zero else "the untrained weights"
    what = f"the weights after update {oldest}" if oldest > start else f"{initial} it began with"
    optimizer._notices.warn(
        f"The run ends on an average that is too young: after {updates:,} updates, {share:.0%} of "
        f"{type(optimizer).__name__}'s average is still {what}. {_cure(optimizer, updates)}"
    )


def _cure(optimizer: AveragedOptimizerWrapper, updates: int) -> str:
    if isinstance(optimizer, SWA):
        return (
            f"Raise `start_averaging` to the last part of the run, such as {updates * 3 // 4}, or "
            "train for longer."
        )
    if updates < 2:
        return "Train for longer."
    decay = _ADVISED_SHARE ** (1 / updates)
    digits = 1 - math.floor(math.log10(1 - decay))
    return (
        f"Pass `dynamic_decay=True`, lower `average_decay` to about {round(decay, digits)}, or "
        "train for longer."
    )
