"""Running a rule's dense updates together, where the back end can fuse them."""

from collections.abc import Callable, Hashable

from talweg.backend import Tensor, Variable, native
from talweg.backend.protocol import FusedJob
from talweg.engine.chain.context import SharedAverages
from talweg.engine.gradients import TouchedRows
from talweg.engine.update.formula import Formula
from talweg.engine.update.fusion import Fusion
from talweg.engine.update.numbers import StepNumbers, unpacked
from talweg.engine.update.parameter import Parameter, Update
from talweg.engine.update.plans import Plans
from talweg.engine.update.settings import Settings

_MANY_STEPS = 8


def run_fused(
    updates: list[Update],
    numbers: StepNumbers,
    shared: SharedAverages | None,
    settings: Settings,
    plans: Plans,
    warn: Callable[[str], None],
) -> tuple[list[Update], frozenset[int]]:
    """Returns the other updates, and the `id`s of the variables that were written."""
    plain: list[Update] = []
    others: list[Update] = []
    for update in updates:
        is_plain = update.mask is None and type(update.gradient) is not TouchedRows
        (plain if is_plain else others).append(update)
    if not (plain and native.can_fuse_now()):
        return others + plain, frozenset()
    parameters = [update.parameter for update in plain]

    def scalars(dtype: str) -> list[Tensor]:
        count = native.placed(numbers.updates, parameters[0].variable)
        return [*numbers.packed(dtype), count, *([shared.share(dtype)] if shared else [])]

    def job_for(places: list[int]) -> tuple[FusedJob, str]:
        batch, formula = [parameters[place] for place in places], plain[places[0]].formula(settings)
        needs_whole_tensors = settings.rule.whole_tensor_need or settings.cautious
        job = FusedJob(
            function=_function(formula, list(batch[0].slots), numbers.names),
            targets=[[p.variable, *p.slots.values(), *_averages_of(p, shared)] for p in batch],
            borrowed=1,
            scalars=scalars(batch[0].dtype),
            is_element_wise=formula.traits.get("element_wise", True) and not needs_whole_tensors,
            jit_compile=settings.jit_compile,
            warn=warn,
            by_set=numbers.by_set,
            sets=[parameter.set for parameter in batch],
        )
        return job, batch[0].dtype

    fusion = plans.of_members(
        parameters,
        (numbers.names, numbers.by_set, shared and id(shared.by_weight)),
        lambda: Fusion([_kind(parameter, shared) for parameter in parameters], job_for),
    )
    if plans.misses_in_a_row >= _MANY_STEPS and fusion.is_costly:
        warn(
            "The update is compiled anew at every step, as a setting or the set of gradients keeps "
            "changing. Give the optimizer `jit_compile=False`."
        )
    fusion.run([update.gradient for update in plain], scalars)
    return others + [plain[place] for place in fusion.left], fusion.written


def _function(
    formula: Formula, slots: list[str], names: tuple[str, ...]
) -> Callable[[Tensor, list[Tensor], list[Tensor]], list[Tensor]]:
    count = len(names) + 2  # the place of `Step.updates`, which the averages' share may follow

    def function(gradient: Tensor, values: list[Tensor], scalars: list[Tensor]) -> list[Tensor]:
        step = unpacked(scalars[:count], names, scalars[count])
        weight, state = formula(
            step, gradient, values[0], dict(zip(slots, values[1:], strict=False))
        )
        averages = [native.blend(old, weight, scalars[-1]) for old in values[1 + len(slots) :]]
        return [weight, *(state[name] for name in slots), *averages]

    return function


def _averages_of(parameter: Parameter, shared: SharedAverages | None) -> list[Variable]:
    weight = parameter.variable
    average = shared.by_weight.get(id(weight)) if shared else None
    return [] if average is None or weight.constraint is not None else [average]


def _kind(parameter: Parameter, shared: SharedAverages | None) -> Hashable | None:
    if parameter.is_rounded:
        return None
    averages = len(_averages_of(parameter, shared))
    return parameter.dtype, tuple(parameter.slots), repr(parameter.traits), averages
