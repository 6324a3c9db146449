"""The base of the optimizers that divide their variables among others."""

from collections.abc import Iterable, Sequence
from typing import Any

from talweg._core import checks
from talweg.backend import Tensor, Variable
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.chain.foreign import checked_inner, stage_of
from talweg.engine.chain.parts import Part, Parts, checked_spanning_option
from talweg.engine.chain.stage import Stage
from talweg.engine.facade.base import RowAwareOptimizer


class PartitionedOptimizer(RowAwareOptimizer):
    """A subclass says in `_assign` which variables each part gets."""

    _reads_gradients = False  # `Parts` decides

    def __init__(self, optimizers: Sequence[Any], default: Any, **options: Any) -> None:
        name = options.pop("name", None)
        options = {key: checked_spanning_option(key, value) for key, value in options.items()}
        options = {key: value for key, value in options.items() if value is not None}
        for optimizer in optimizers:
            factor = checked_inner(optimizer, type(self).__name__).loss_scale_factor
            if factor not in (None, options.get("loss_scale_factor")):
                checks.reject("loss_scale_factor", factor, "left out of a part: the loss is shared")
        # Given a function, Keras creates no variable for a rate that would never be used.
        super().__init__(learning_rate=lambda: self.learning_rate, name=name, **options)
        parts = [Part(optimizer, stage_of(optimizer)) for optimizer in optimizers]
        self._parts = Parts(self, parts, self._notices, default)
        self._parts.check_options()
        self._share_loss_scale()
        self._tracked_parts = list(optimizers)  # for `tf.train.Checkpoint`

    def __dir__(self) -> Iterable[str]:
        # Keras saves every optimizer that `dir` leads it to, and this one stores their state.
        hidden = ("_tracked_parts", "parts", "default", "optimizer_specs")
        return [name for name in super().__dir__() if name not in hidden]

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        raise NotImplementedError

    def _beneath(self) -> Sequence[Stage]:
        return [self._parts]

    def _share_loss_scale(self) -> None:
        for part in self._parts.parts:
            if part.optimizer.loss_scale_factor != self.loss_scale_factor:
                part.stage._set_option("loss_scale_factor", self.loss_scale_factor)

    def _accept_setting(self, name: str, old: Any) -> None:
        self.__dict__[name] = checked_spanning_option(name, getattr(self, name))
        if name == "gradient_accumulation_steps" and old != getattr(self, name):
            self._refuse_after_build(name)
        self._parts.check_options()
        self._share_loss_scale()

    @property
    def iterations(self) -> Tensor:
        steps = self._calls_per_update()
        return self._call_counter() if steps == 1 else self._update_count()

    @property
    def variables(self) -> list[Variable]:
        own = super().variables
        return [*own[:1], *(v for p in self._parts.parts for v in p.optimizer.variables), *own[1:]]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for part in self._parts.parts:
            part.optimizer.exclude_from_weight_decay(var_list, var_names)

    def _build_parts(self, variables: list[Variable], holder: Any) -> None:
        for part, own in zip(self._parts.parts, self._assign(variables), strict=True):
            part.variables = own
        self._parts._build(variables, holder)

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        self._settings.note_use()
        return self._parts._step(pairs, context)
