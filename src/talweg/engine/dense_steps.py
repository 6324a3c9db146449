"""A rule's dense updates as jobs for the back end to fuse."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import keras

from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine.fusion import Fusion
from talweg.engine.gradients import TouchedRows
from talweg.engine.parameter import Parameter, Update
from talweg.engine.step import Step


@dataclass(frozen=True)
class Riders:
    """Averages that take in each new weight in the same pass, while it is still in the cache.

    Attributes:
        averages: By the `id` of their weights.
        share: From (the updates before this one, a dtype) to the new weight's share.
    """

    averages: dict[int, Variable]
    share: Callable[[Tensor, str], Tensor]


class DenseSteps(Fusion):
    """`riders` is set by an averaging wrapper, for the length of its call."""

    def __init__(self, optimizer: Any, whole_rule: Callable[..., Any], warn: Any) -> None:
        super().__init__()
        self._optimizer, self._whole_rule, self._warn = optimizer, whole_rule, warn
        self.riders: Riders | None = None
        self._planned_riders: Riders | None = None

    def take(self, updates: list[Update], step_in: Callable[[str], Step]) -> list[Update]:
        """Run the plain dense updates together where that is quicker, and return the others."""
        if self.riders is not self._planned_riders:
            self._planned_riders = self.riders
            self.forget()
        plain: list[Update] = []
        others: list[Update] = []
        for update in updates:
            is_plain = update.mask is None and type(update.gradient) is not TouchedRows
            (plain if is_plain else others).append(update)

        def numbers(dtype: str) -> list[Tensor]:
            step = step_in(dtype)
            count = native.placed(step.updates, parameters[0].variable)
            shares = [self.riders.share(count, dtype)] if self.riders else []
            return [step.learning_rate, step.number, count, *step.shared.values(), *shares]

        def job_for(group: list[Parameter]) -> FusedJob:
            return self._job(group, list(step_in(group[0].dtype).shared), numbers(group[0].dtype))

        parameters, gradients = [u.parameter for u in plain], [u.gradient for u in plain]
        left = self.run(self._optimizer, parameters, gradients, numbers, self._kind, job_for)
        return others + [plain[place] for place in left]

    def _riding(self, parameter: Parameter) -> list[Variable]:
        weight = parameter.variable
        average = self.riders.averages.get(id(weight)) if self.riders else None
        return [] if average is None or weight.constraint is not None else [average]

    def _kind(self, parameter: Parameter) -> Hashable | None:
        stored = keras.backend.standardize_dtype(parameter.variable.dtype)
        if parameter.narrow or stored != parameter.dtype:
            return None
        return stored, tuple(parameter.slots), repr(parameter.traits), len(self._riding(parameter))

    def _job(self, group: list[Parameter], shared: list[str], examples: list[Tensor]) -> FusedJob:
        optimizer, traits, slots = self._optimizer, group[0].traits, list(group[0].slots)

        def function(gradient: Tensor, values: list[Tensor], numbers: list[Tensor]) -> list[Tensor]:
            rate, number, count, *rest = numbers
            step = Step(rate, number, count, dict(zip(shared, rest, strict=False)), traits)
            state = dict(zip(slots, values[1:], strict=False))
            weight, state = self._whole_rule(step, False, gradient, values[0], state)
            averages = [native.blend(old, weight, numbers[-1]) for old in values[1 + len(slots) :]]
            return [weight, *(state[name] for name in slots), *averages]

        needs_whole_tensors = optimizer.whole_tensor_need or optimizer.cautious
        return FusedJob(
            function=function,
            targets=[[p.variable, *p.slots.values(), *self._riding(p)] for p in group],
            borrowed=1,
            scalars=examples,
            is_element_wise=traits.get("element_wise", True) and not needs_whole_tensors,
            jit_compile=optimizer.jit_compile,
            warn=self._warn,
        )
