"""The types that give each set of variables an optimizer of its own, all on one schedule."""

from typing import Annotated, Any

import keras

from talweg import optimizers
from talweg._core import checks
from talweg.config.fields import Block, Nested, NonNegative, Period, Real
from talweg.config.kinds import Kind
from talweg.engine.chain.rate import is_schedule
from talweg.schedules.combinators import Scaled


class Partition(Block):
    """An optimizer for each path pattern; `rate_scales` has factors on the parts' rates."""

    parts: Annotated[Any, Nested("optimizer", "mapping")]
    default: Annotated[Any, Nested("optimizer")]
    rate_scales: dict[str, NonNegative] | None = None
    clipnorm: Real | None = None
    clipvalue: Real | None = None
    global_clipnorm: Real | None = None
    gradient_accumulation_steps: Period | None = None
    loss_scale_factor: Real | None = None


def _partition(rate: Any, /, parts: Any, default: Any, rate_scales: Any, **options: Any) -> Any:
    for pattern, scale in (rate_scales or {}).items():
        if pattern not in parts:
            checks.reject("rate_scales", rate_scales, f"for patterns of `parts`: {list(parts)}")
        if callable(rate) and not is_schedule(rate):
            checks.reject("rate_scales", rate_scales, "left out where the rate is a function")
        parts[pattern].learning_rate = Scaled(rate, scale) if callable(rate) else rate * scale
    return optimizers.Partition(parts, default, **options)


class MultiOptimizer(Block):
    """Keras's `MultiOptimizer`: an optimizer for each path pattern, all on one schedule."""

    default_optimizer: Annotated[Any, Nested("optimizer")]
    optimizer_map: Annotated[Any, Nested("optimizer", "mapping")]


def _multi(rate: Any, /, default_optimizer: Any, optimizer_map: Any, name: str | None) -> Any:
    by_path = keras.optimizers.OptimizerMap(default_optimizer, optimizer_map)
    return keras.optimizers.MultiOptimizer(by_path, name=name)


PARTITION = Kind(Partition, _partition)
MULTI_OPTIMIZER = Kind(MultiOptimizer, _multi)
