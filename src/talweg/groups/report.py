"""A table of what an optimizer does to which weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras.optimizers import LossScaleOptimizer

from talweg._core import checks
from talweg._core.building import build_for
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.compiled_models import models_compiled_with
from talweg._core.layers import check_built
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context
from talweg.engine.chain.foreign import ForeignStage
from talweg.engine.chain.rate import Rate, as_float, current_value, is_schedule, scheduled
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.held import KerasParts, held
from talweg.engine.update.stage import RuleStage
from talweg.groups.peaks import LONGEST_RUN, peak_of
from talweg.schedules.restarted import as_given
from talweg.schedules.spanning import over_a_run_of, without_length

_HEADER = "Groups Variables Size Scale Rate Peak Decay Algorithm Path Example"


class _Treatment(NamedTuple):
    groups: str
    scale: float
    rate: float
    peak: float
    decay: float
    algorithm: str
    path: str


def summary(optimizer: Any, print_fn: Callable[[str], Any] = print) -> None:
    """Print a line for each set of weights that the optimizer treats alike.

    A line has the set's groups, its size, its `rate_scale`, and its learning rate and weight decay
    at the next step. If a schedule takes a rate higher at another step, as after a warm-up, there
    is also a column with the peak rates. Then come its algorithm, and the path of its update:
    "dense", or for a table what `table_paths()` gives.

    Args:
        optimizer: An optimizer with any wrappers and parts, or a compiled model. Straight after
            `compile`, this builds the optimizer, as `fit` would.
        print_fn: Is given the table.

    Example:
        >>> layers = [keras.Input((3,)), keras.layers.Dense(2, name="out")]
        >>> model = keras.Sequential(layers, name="m")
        >>> optimizer = talweg.optimizers.AdamW(0.001, 0.05, groups=[talweg.groups.no_decay(model)])
        >>> model.compile(optimizer, "mse")
        >>> talweg.groups.summary(optimizer)
        Groups    Variables  Size  Scale  Rate   Decay  Algorithm  Path   Example
        -         1          6     1      0.001  0.05   AdamW      dense  m/out/kernel
        no_decay  1          2     1      0.001  0      AdamW      dense  m/out/bias
    """
    optimizer = _built(optimizer)
    if isinstance(whole := held(optimizer), KerasParts):
        whole.build(keras_private.built_variables(optimizer), None)
    stage = whole.stage
    paths = {id(each.table): each.path for each in stage.table_paths()}
    sets = defaultdict(list)
    for variable, treatment in _treatments(stage, Context()):
        sets[treatment._replace(path=paths.get(id(variable), "dense"))].append(variable)
    rows = [_HEADER.split(), *(_row(*entry) for entry in sets.items())]
    rate, peak = rows[0].index("Rate"), rows[0].index("Peak")
    if all(row[rate] == row[peak] for row in rows[1:]):
        rows = [row[:peak] + row[peak + 1 :] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_fn("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _built(given: Any) -> Any:
    """The built optimizer beneath any loss scaler."""
    is_model = isinstance(given, keras.Model)
    optimizer = getattr(given, "optimizer", None) if is_model else given
    if not isinstance(optimizer, keras.Optimizer):
        checks.reject("optimizer", given, "an optimizer, or a compiled model")
    while isinstance(optimizer, LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if optimizer.built:
        return optimizer
    models = [given] if is_model else models_compiled_with(optimizer)
    if len(models) != 1:
        raise ValueError(
            f"{optimizer.name!r} does not know its variables yet, and {len(models)} models are "
            "compiled with it. Pass `summary` the compiled model, or first call "
            "`optimizer.build(model.trainable_variables)`."
        )
    check_built(models[0], "summary")
    build_for(models[0], models[0].optimizer, models[0].trainable_variables)
    return optimizer


def _row(treatment: _Treatment, variables: list[Variable]) -> list[str]:
    groups, *numbers, algorithm, path = treatment
    counts = f"{len(variables)}", f"{sum(math.prod(variable.shape) for variable in variables):,}"
    return [groups, *counts, *(f"{n:.3g}" for n in numbers), algorithm, path, path_of(variables[0])]


def _next_and_peak(
    stage: Stage, rate: Rate, context: Context, step_rate: Callable[[Tensor, Tensor], Tensor]
) -> tuple[float, float]:
    """`step_rate` is a rule's own schedule, which acts on top of `rate`."""

    def final(plain: Tensor, count: Tensor) -> float:
        plain, count = native.tensor(plain, "float32"), native.tensor(count, "float32")
        return as_float(step_rate(plain, native.placed(count)))

    def at(step: int) -> float:
        count = native.tensor(step, "int32")
        return final(scheduled(source, count) * rate.scale if is_schedule(source) else plain, count)

    source, spans = as_given(rate.source), [inner._span for inner in without_length(rate.source)]
    if None in spans:
        source = over_a_run_of(LONGEST_RUN, source)  # the length hardly changes the peak
        now = at(0)
    else:
        plain = stage.outside.get_rate(context)
        now = final(plain, stage.update_count())
    start = 0 if None in spans else min((span.start for span in spans if span), default=0)
    return now, max(now, peak_of(lambda step: at(start + step)))


def _treatments(stage: Stage, context: Context) -> Iterator[tuple[Variable, _Treatment]]:
    for beneath in stage.beneath:
        yield from _treatments(beneath, stage.own_context(context))
    if isinstance(stage, ForeignStage):
        optimizer = stage.optimizer
        rates = _next_and_peak(stage, stage.rate, context, lambda rate, count: rate)
        decay = as_float(
            current_value(optimizer.weight_decay or 0.0, stage.update_count(), "float32")
        )
        for variable in keras_private.built_variables(optimizer):
            own = decay * keras_private.takes_decay(optimizer, variable)
            yield variable, _Treatment("-", 1.0, *rates, own, type(optimizer).__name__, "")
    elif isinstance(stage, RuleStage):
        yield from _treatments_by_rule(stage, context)


def _treatments_by_rule(
    stage: RuleStage, context: Context
) -> Iterator[tuple[Variable, _Treatment]]:
    rule, count = stage.settings.rule, stage.update_count()
    decay = as_float(current_value(stage.settings.weight_decay or 0.0, count, "float32"))
    rate, peak = _next_and_peak(stage, stage.rate, context, rule.step_rate)
    for parameter in stage.parameters.values():
        groups = [stage.groups.members[place] for place in stage.groups.sets[parameter.set]]
        algorithm, factor = rule._algorithm_of(parameter.traits)
        scale = math.prod(group.rate_scale for group in groups)
        decays = parameter.traits.get("decays", True)
        yield (
            parameter.variable,
            _Treatment(
                " + ".join(map(str, groups)) or "-",
                scale,
                rate * factor * scale,
                peak * factor * scale,
                decay * decays * math.prod(group.decay_scale for group in groups),
                algorithm,
                "",
            ),
        )
