"""Keras callbacks."""

from talweg.callbacks.advance_epoch import AdvanceEpoch
from talweg.callbacks.apply_pending import ApplyPending
from talweg.callbacks.evict_rows import EvictRows
from talweg.callbacks.keep_checkpoints import KeepCheckpoints
from talweg.callbacks.log_optimizer import LogOptimizer
from talweg.callbacks.needed import needed_by
from talweg.callbacks.run_length import RunLength
from talweg.callbacks.use_averages import UseAverages

__all__ = [
    "AdvanceEpoch",
    "ApplyPending",
    "EvictRows",
    "KeepCheckpoints",
    "LogOptimizer",
    "RunLength",
    "UseAverages",
    "needed_by",
]
