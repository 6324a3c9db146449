"""Finding the callbacks that an optimizer needs."""

from typing import Any

import keras

from talweg._core import checks, keras_versions
from talweg._core.notices import Notices
from talweg.callbacks.advance_epoch import AdvanceEpoch
from talweg.callbacks.log_optimizer import LogOptimizer
from talweg.callbacks.run_length import RunLength
from talweg.callbacks.use_averages import UseAverages
from talweg.engine.facade.epochs import EpochCounting
from talweg.schedules.spanning import without_length
from talweg.wrappers.averaging.base import AveragedOptimizerWrapper
from talweg.wrappers.clocks import clocked_schedules
from talweg.wrappers.monitored import Monitored
from talweg.wrappers.nesting import find, find_all, innermost, unwrapped


def needed_by(optimizer: Any, *, refresh_data: Any = None) -> list[keras.callbacks.Callback]:
    """Return new callbacks for `fit`: those that this optimizer needs, and no others.

    It looks through all wrappers, parts and schedules. Put the result before your own callbacks.

    | The optimizer has | The list has |
    |---|---|
    | An average of the weights, such as `MovingAverage` | `UseAverages` |
    | An epoch clock without `steps_per_epoch` | `AdvanceEpoch` |
    | A schedule without a length | `RunLength` |
    | `Monitored` | `LogOptimizer` |

    Args:
        optimizer: The one that the model is compiled with. It need not be built.
        refresh_data: Passed on to `UseAverages`, if there is an average.

    Example:
        >>> adam = talweg.optimizers.Adam(talweg.schedules.WarmupCosine(1e-3, warmup=0.1))
        >>> callbacks = talweg.callbacks.needed_by(talweg.optimizers.MovingAverage(adam))
        >>> [type(callback).__name__ for callback in callbacks]
        ['UseAverages', 'RunLength']
    """
    if not isinstance(optimizer, keras.Optimizer):
        checks.reject("optimizer", optimizer, "an optimizer, such as `model.optimizer`")
    if any(map(keras_versions.is_multi_optimizer, innermost(optimizer))):
        raise ValueError(
            "A `MultiOptimizer` that was given a function shows its parts only once it is built. "
            f"First call `optimizer.build(model.trainable_variables)`. Received: {optimizer!r}"
        )
    callbacks = []
    if find(optimizer, AveragedOptimizerWrapper):  # type: ignore[type-abstract]
        callbacks.append(UseAverages(refresh_data))  # the only one whose place can matter
    if any(not clock.steps_per_epoch for clock in find_all(optimizer, EpochCounting)):
        callbacks.append(AdvanceEpoch())
    if any(without_length(schedule) for schedule, _ in clocked_schedules(optimizer)):
        callbacks.append(RunLength())
    if any(isinstance(each, Monitored) for each in unwrapped(optimizer)):
        callbacks.append(LogOptimizer())
    elif find(optimizer, Monitored):
        Notices().warn(
            "`Monitored` is within one part, where LogOptimizer cannot log it. Put it around the "
            "whole of the `Partition`."
        )
    return callbacks
