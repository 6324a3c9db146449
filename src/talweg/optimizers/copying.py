"""A copy of an optimizer without its state, at another rate."""

import warnings
from typing import Any

import keras
import numpy as np

from talweg._core import keras_versions
from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable
from talweg.engine.chain.parts import SPANNING_OPTIONS
from talweg.engine.chain.rate import as_float, is_schedule
from talweg.engine.facade.held import held
from talweg.engine.facade.partitioned import PartitionedOptimizer
from talweg.optimizers.muon import Muon
from talweg.schedules.restarted import as_given
from talweg.schedules.spanning import over_a_run_of
from talweg.wrappers.lookahead import Lookahead
from talweg.wrappers.loss_scale import LossScaleOptimizer
from talweg.wrappers.nesting import unwrapped
from talweg.wrappers.transformed import Transformed

_STEPS_SEARCHED = np.unique(np.geomspace(1, 1e6, 61).astype(int)) - 1  # for a schedule's peak
_LONG_RUN = 1_000_000  # for a schedule that waits for `RunLength`


def fresh_copy(optimizer: Any, variables: list[Variable], rate: float) -> Any:
    """With the wrappers that shape a step, and without those that only watch.

    The rates of parts keep their proportions; for a schedule, that of its peak.
    """
    *wrappers, innermost = unwrapped(optimizer)
    if isinstance(innermost, PartitionedOptimizer) or keras_versions.is_multi_optimizer(innermost):
        copy = _copy_of_parts(innermost, variables, rate)
    else:
        copy = _copy_at(innermost, rate)
    return _wrapped_like(wrappers, copy)


def unbuilt_copy(optimizer: Any, variables: list[Variable]) -> Any:
    """A `fresh_copy` at the optimizer's own rate; for a schedule, that of its peak."""
    return fresh_copy(optimizer, variables, _peak_rate(optimizer))


def _copy_at(optimizer: Any, rate: float) -> Any:
    with warnings.catch_warnings(action="ignore"):  # about a rate that is a lambda
        config = optimizer.get_config()
    if "learning_rate" not in config:
        raise ValueError(f"{type(optimizer).__name__} has no one learning rate to find.")
    copy = type(optimizer).from_config(config | {"learning_rate": rate})
    if is_schedule(copy.weight_decay):
        copy.weight_decay = over_a_run_of(_LONG_RUN, copy.weight_decay)
    if isinstance(optimizer, Muon) and optimizer._routing:
        copy._routing = optimizer._routing.copy()  # it knows the very variables
    return copy


def _wrapped_like(wrappers: list[Any], copy: Any) -> Any:
    for wrapper in reversed(wrappers):
        if isinstance(wrapper, Transformed):
            copy = Transformed(copy, wrapper.gradient_transformers)
        elif isinstance(wrapper, Lookahead):
            copy = Lookahead(copy, wrapper.sync_period, wrapper.slow_step_size)
        elif isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
            copy = LossScaleOptimizer(copy, wrapper.initial_scale)
    return copy


def _copy_of_parts(optimizer: Any, variables: list[Variable], rate: float) -> Any:
    parts, default = _parts_of(optimizer, variables)
    lead = next((place for place, (part, _) in enumerate(parts) if part is default), 0)
    peaks = [_peak_rate(part) for part, _ in parts]
    if not peaks[lead]:
        raise ValueError(f"The rate of {parts[lead][0].name!r}, which stands for all parts, is 0.")
    copies = [
        (fresh_copy(part, own, rate * peak / peaks[lead]), own)
        for (part, own), peak in zip(parts, peaks, strict=True)
    ]
    options = {name: getattr(optimizer, name) for name in SPANNING_OPTIONS}
    return _GivenParts(copies, copies[lead][0], **options)


def _parts_of(optimizer: Any, variables: list[Variable]) -> tuple[list[tuple[Any, Any]], Any]:
    """The parts that get variables, each with those; and the default part."""
    if not isinstance(optimizer, PartitionedOptimizer):
        chosen = [keras_private.part_for(optimizer, variable) for variable in variables]
        pairs = list(zip(variables, chosen, strict=True))
        parts = [(o, [v for v, own in pairs if own is o]) for o in dict.fromkeys(chosen)]
        return parts, keras_private.default_part(optimizer)
    own_parts = optimizer._held
    assigned = (
        [p.variables for p in own_parts.parts] if optimizer.built else optimizer._assign(variables)
    )
    trained = set(map(id, variables))
    assigned = [[variable for variable in own if id(variable) in trained] for own in assigned]
    parts = [(p.optimizer, own) for p, own in zip(own_parts.parts, assigned, strict=True) if own]
    return parts, own_parts.default


def _peak_rate(optimizer: Any) -> float:
    rate = held(optimizer).stage.rates()[0]
    if not is_schedule(rate.source):
        return as_float(optimizer.learning_rate)
    schedule = over_a_run_of(_LONG_RUN, as_given(rate.source))
    return rate.scale * max(as_float(schedule(int(step))) for step in _STEPS_SEARCHED)


class _GivenParts(PartitionedOptimizer):
    _stores_scales_of_parts = False

    def __init__(
        self, parts: list[tuple[Any, list[Variable]]], default: Any, **options: Any
    ) -> None:
        super().__init__([optimizer for optimizer, _ in parts], default, **options)
        for part, (_, variables) in zip(self._held.parts, parts, strict=True):
            part.variables = variables

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        given = set(map(id, variables))  # a GAN's optimizer gets only some of the model's
        return [[v for v in part.variables if id(v) in given] for part in self._held.parts]
