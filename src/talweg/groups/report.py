"""A table of what an optimizer does to which weights."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
from keras.optimizers import LossScaleOptimizer

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.variables import path_of
from talweg.backend import Variable, native
from talweg.engine.chain.context import Context
from talweg.engine.chain.foreign import ForeignStage
from talweg.engine.chain.rate import as_float, current_value
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.held import KerasParts, held
from talweg.engine.update.stage import RuleStage

_HEADER = ("Groups", "Variables", "Size", "Scale", "Rate", "Decay", "Algorithm", "Path", "Example")


class _Treatment(NamedTuple):
    groups: str
    scale: float
    rate: float
    decay: float
    algorithm: str
    path: str


def summary(optimizer: Any, print_fn: Callable[[str], Any] = print) -> None:
    """Print a line for each set of weights that the optimizer treats alike.

    A line has the set's groups, its size, its `rate_scale`, and its learning rate and weight decay
    at the next step. Then come its algorithm, and the path of its update: "dense", or for a table
    what `table_paths()` gives.

    Args:
        optimizer: A built optimizer, with any wrappers and parts. To look before `fit`, call
            `optimizer.build(model.trainable_variables)`.
        print_fn: Is given the table.

    Example:
        >>> layers = [keras.Input((3,)), keras.layers.Dense(2, name="out")]
        >>> model = keras.Sequential(layers, name="m")
        >>> optimizer = talweg.optimizers.AdamW(0.001, 0.05, groups=[talweg.groups.no_decay(model)])
        >>> optimizer.build(model.trainable_variables)
        >>> talweg.groups.summary(optimizer)
        Groups    Variables  Size  Scale  Rate   Decay  Algorithm  Path   Example
        -         1          6     1      0.001  0.05   AdamW      dense  m/out/kernel
        no_decay  1          2     1      0.001  0      AdamW      dense  m/out/bias
    """
    if not isinstance(optimizer, keras.Optimizer):
        checks.reject("optimizer", optimizer, "an optimizer, such as `model.optimizer`")
    while isinstance(optimizer, LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    if not optimizer.built:
        raise ValueError(
            f"{optimizer.name!r} does not know its variables yet. First call "
            "`optimizer.build(model.trainable_variables)`, or `fit`."
        )
    if isinstance(whole := held(optimizer), KerasParts):
        whole.build(keras_private.built_variables(optimizer), None)
    stage = whole.stage
    paths = {id(each.table): each.path for each in stage.table_paths()}
    sets = defaultdict(list)
    for variable, treatment in _treatments(stage, Context()):
        sets[treatment._replace(path=paths.get(id(variable), "dense"))].append(variable)
    rows = [_HEADER, *(_row(*entry) for entry in sets.items())]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print_fn("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows))


def _row(treatment: _Treatment, variables: list[Variable]) -> tuple[str, ...]:
    groups, scale, rate, decay, algorithm, path = treatment
    size = sum(math.prod(variable.shape) for variable in variables)
    numbers = f"{len(variables)}", f"{size:,}", f"{scale:.3g}", f"{rate:.3g}", f"{decay:.3g}"
    return groups, *numbers, algorithm, path, path_of(variables[0])


def _treatments(stage: Stage, context: Context) -> Iterator[tuple[Variable, _Treatment]]:
    for beneath in stage.beneath:
        yield from _treatments(beneath, stage.own_context(context))
    if isinstance(stage, ForeignStage):
        optimizer, rate = stage.optimizer, as_float(stage.get_rate(context))
        decay = as_float(
            current_value(optimizer.weight_decay or 0.0, stage.update_count(), "float32")
        )
        for variable in keras_private.built_variables(optimizer):
            own = decay * keras_private.takes_decay(optimizer, variable)
            yield variable, _Treatment("-", 1.0, rate, own, type(optimizer).__name__, "")
    elif isinstance(stage, RuleStage):
        yield from _treatments_by_rule(stage, context)


def _treatments_by_rule(
    stage: RuleStage, context: Context
) -> Iterator[tuple[Variable, _Treatment]]:
    rule, count = stage.settings.rule, stage.update_count()
    decay = as_float(current_value(stage.settings.weight_decay or 0.0, count, "float32"))
    plain_rate = native.tensor(stage.outside.get_rate(context), "float32")
    rate = as_float(rule.step_rate(plain_rate, native.placed(native.tensor(count, "float32"))))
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
                decay * decays * math.prod(group.decay_scale for group in groups),
                algorithm,
                "",
            ),
        )
