"""The base of the optimizers that divide their variables among others."""

from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg.backend import Tensor, Variable
from talweg.engine.chain.parts import PartsStage, Spanning
from talweg.engine.facade.held import Parts, checked_spanning_option
from talweg.engine.facade.holder import HoldingOptimizer, checked_inner


class PartitionedOptimizer(HoldingOptimizer):
    """A subclass says in `_assign` which variables each part gets."""

    _held: Parts
    _stage: PartsStage
    _stores_scales_of_parts = True  # in variables, which the files of some classes have no room for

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
        self._stage = PartsStage(self._supplies(), keras_private.call_counter(self))
        self._held = Parts(self, self._stage, list(optimizers), default)
        self._check_and_share_settings()
        self._tracked_parts = list(optimizers)  # for `tf.train.Checkpoint`

    def _assign(self, variables: list[Variable]) -> list[list[Variable]]:
        raise NotImplementedError

    def _configure(self) -> None:
        self._stage.settings = Spanning.of(self)

    def _check_and_share_settings(self) -> None:
        self._configure()
        self._stage.check_settings()
        for part in self._held.parts:
            if part.optimizer.loss_scale_factor != self.loss_scale_factor:
                part.set_option("loss_scale_factor", self.loss_scale_factor)

    def _accept_setting(self, name: str, old: Any) -> None:
        self.__dict__[name] = checked_spanning_option(name, getattr(self, name))
        if name == "gradient_accumulation_steps" and old != getattr(self, name):
            self._refuse_after_build(name)
        self._check_and_share_settings()

    @property
    def iterations(self) -> Tensor:
        steps = self._stage.calls_per_update()
        return self._stage.call_counter() if steps == 1 else self._stage.update_count()

    @property
    def variables(self) -> list[Variable]:
        own = super().variables
        return [*own[:1], *(v for p in self._held.parts for v in p.optimizer.variables), *own[1:]]

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Any = None) -> None:
        for part in self._held.parts:
            part.optimizer.exclude_from_weight_decay(var_list, var_names)

    def build_state(self, variables: list[Variable]) -> None:
        for part, own in zip(self._held.parts, self._assign(variables), strict=True):
            part.variables = own
        self._held.build(variables, holder=self if self._stores_scales_of_parts else None)
