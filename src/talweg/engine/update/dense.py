"""A rule's dense updates as jobs for the back end to fuse."""

from collections.abc import Callable, Hashable
from typing import Any

import keras

from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine.chain.context import SharedAverages
from talweg.engine.facade import settings
from talweg.engine.gradients import TouchedRows
from talweg.engine.step import Step
from talweg.engine.update.numbers import SetSteps
from talweg.engine.update.parameter import Parameter, Update
from talweg.engine.update.plans import Fusion


class DenseSteps:
    def __init__(self, optimizer: Any, whole_rule: Callable[..., Any], warn: Any) -> None:
        self._optimizer, self._whole_rule, self._warn = optimizer, whole_rule, warn
        self._fusion = Fusion()
        self.forget = self._fusion.forget

    def take(
        self, updates: list[Update], steps: SetSteps, shared: SharedAverages | None
    ) -> tuple[list[Update], frozenset[int]]:
        """Run the plain dense updates together where that is quicker.

        Returns:
            The other updates, and the `id`s of the variables that were written.
        """
        if not updates:
            return [], frozenset()
        plain: list[Update] = []
        others: list[Update] = []
        for update in updates:
            is_plain = update.mask is None and type(update.gradient) is not TouchedRows
            (plain if is_plain else others).append(update)

        def averages_of(parameter: Parameter) -> list[Variable]:
            weight = parameter.variable
            average = shared.by_weight.get(id(weight)) if shared else None
            return [] if average is None or weight.constraint is not None else [average]

        def numbers(dtype: str) -> list[Tensor]:
            count = native.placed(steps.updates, parameters[0].variable)
            shares = [shared.share(dtype)] if shared else []
            return [*steps.numbers(dtype).values, count, *shares]

        def job_for(group: list[Parameter]) -> FusedJob:
            dtype = group[0].dtype
            targets = [[p.variable, *p.slots.values(), *averages_of(p)] for p in group]
            job = self._job(group[0], targets, steps.shared_names, numbers(dtype))
            return job._replace(by_set=steps.numbers(dtype).by_set, sets=[p.set for p in group])

        def built_in() -> Any:
            names = steps.shared_names
            return settings.fingerprint(self._optimizer), names, shared and id(shared.by_weight)

        parameters, gradients = [u.parameter for u in plain], [u.gradient for u in plain]
        left, written = self._fusion.run(
            built_in,
            parameters,
            gradients,
            numbers,
            lambda parameter: _kind(parameter, len(averages_of(parameter))),
            job_for,
        )
        return others + [plain[place] for place in left], written

    def _job(
        self, like: Parameter, targets: list[Any], shared: list[str], examples: list[Tensor]
    ) -> FusedJob:
        optimizer, traits, slots = self._optimizer, like.traits, list(like.slots)

        def function(gradient: Tensor, values: list[Tensor], numbers: list[Tensor]) -> list[Tensor]:
            rate, number, *rest = numbers
            named = dict(zip(shared, rest, strict=False))
            step = Step(rate, number, rest[len(shared)], named, traits)
            state = dict(zip(slots, values[1:], strict=False))
            weight, state = self._whole_rule(step, False, gradient, values[0], state)
            averages = [native.blend(old, weight, numbers[-1]) for old in values[1 + len(slots) :]]
            return [weight, *(state[name] for name in slots), *averages]

        needs_whole_tensors = optimizer.whole_tensor_need or optimizer.cautious
        return FusedJob(
            function=function,
            targets=targets,
            borrowed=1,
            scalars=examples,
            is_element_wise=traits.get("element_wise", True) and not needs_whole_tensors,
            jit_compile=optimizer.jit_compile,
            warn=self._warn,
        )


def _kind(parameter: Parameter, averages: int) -> Hashable | None:
    stored = keras.backend.standardize_dtype(parameter.variable.dtype)
    if parameter.narrow or stored != parameter.dtype:
        return None
    return stored, tuple(parameter.slots), repr(parameter.traits), averages
