"""Transforming gradients before the optimizer sees them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from talweg._core import checks
from talweg._core.outside_variables import TransformerVariables
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten, working_dtype
from talweg.backend import Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.merging import standardize
from talweg.engine.chain.stage import Stage, Supplies
from talweg.engine.gradients import Pairs, checked, scaled
from talweg.wrappers.base import OptimizerWrapper

Transformer: TypeAlias = Callable[[Pairs], Any]


def _accepts_rows(transformer: Transformer) -> bool:
    return bool(getattr(transformer, "accepts_rows", False))


def _checked_transformers(given: Any) -> list[Transformer]:
    if not isinstance(given, Sequence) or not all(map(callable, given)):
        checks.reject("gradient_transformers", given, "a list of functions")
    return list(given)


class Transforming(NamedTuple):
    """`own_variables` checks the variables that a transformer returns, and gives the weights."""

    transformers: Sequence[Transformer]
    own_variables: Callable[[list[Variable]], list[Variable]]


class TransformingStage(Stage):
    settings: Transforming

    def __init__(self, supplies: Supplies, inner: Stage) -> None:
        super().__init__(supplies, inner)
        self._outside = TransformerVariables(lambda: self._state() + self.weights, self.notices)

    def quiet_tables(self) -> list[Variable]:
        keeps_rows = all(map(_accepts_rows, self.settings.transformers))
        return super().quiet_tables() if keeps_rows else []

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        overwritten = [pair for pair in pairs if is_overwritten(pair[1])]
        pairs = [pair for pair in pairs if not is_overwritten(pair[1])]
        if factor := self.loss_scale_factor():
            pairs = _times(pairs, 1 / factor)
        for transformer in self.settings.transformers:
            pairs = self._transformed(transformer, pairs)
        # The inner optimizer unscales for itself.
        pairs = (_times(pairs, factor) if factor else pairs) + overwritten
        return self.pass_on(self.receive(pairs), context)

    def _transformed(self, transformer: Transformer, pairs: Pairs) -> Pairs:
        sparse = {id(table) for table in self.tables() if _accepts_rows(transformer)}
        for table in self.tables():
            if id(table) not in sparse:
                self.notices.slow_path(
                    table, f"{transformer!r} needs a dense gradient. See `accepts_rows`."
                )
        given = [(standardize(g, v, id(v) in sparse), v) for g, v in pairs]
        with self._outside.used_by(transformer):
            result = transformer(given)
            result = list(result) if isinstance(result, Iterator) else result  # it may be lazy
        try:
            pairs = [(g, v) for g, v in result if g is not None]
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{transformer!r} must return (gradient, variable) pairs. Received: {result!r}"
            ) from error
        variables = self.settings.own_variables([variable for _, variable in pairs])
        return list(zip(checked(pairs), variables, strict=True))


@register
class Transformed(OptimizerWrapper):
    """Passes the gradients of each call through functions, before the optimizer sees them.

    Use it to change gradients without writing a `train_step`. `talweg.transforms` has some
    ready-made functions.

    A function gets dense gradients, from which `loss_scale_factor` has been divided out. If it has
    the attribute `accepts_rows = True`, it may get `talweg.Rows` for a table instead, and it
    promises to leave the other rows of that table at zero. If it assigns to a variable, that
    variable must come from this optimizer's `add_variable`, because JAX's `fit` keeps no other.

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        gradient_transformers: A list of functions, which run in order. Each takes a list of
            (gradient, variable) pairs, and returns another.
        name: The wrapper's name.

    Example:
        >>> def halve(pairs):
        ...     return [(gradient / 2, variable) for gradient, variable in pairs]
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Transformed(sgd, [halve])
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.2 ]
    """

    _stage: TransformingStage

    def __init__(
        self, optimizer: Any, gradient_transformers: Sequence[Transformer], name: str | None = None
    ) -> None:
        super().__init__(optimizer, name)
        self.gradient_transformers = _checked_transformers(gradient_transformers)

    def _accept_setting(self, name: str, old: Any) -> None:
        if name != "gradient_transformers":
            return
        kept_rows = all(map(_accepts_rows, old))
        keeps_rows = all(map(_accepts_rows, _checked_transformers(self.gradient_transformers)))
        if kept_rows and not keeps_rows and self.tables():
            self._refuse_after_build(name)  # an average above may count on untouched rows

    def _stage_around(self, inner: Stage) -> Stage:
        return TransformingStage(self._supplies(), inner)

    def _configure(self) -> None:
        self._stage.settings = Transforming(self.gradient_transformers, self._own_variables)


def _times(pairs: Pairs, factor: float) -> Pairs:
    return [(scaled(g, native.tensor(float(factor), working_dtype(v))), v) for g, v in pairs]
