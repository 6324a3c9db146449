"""Lookahead."""

from dataclasses import replace
from typing import Any

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome, Pairs
from talweg.engine.facade.released_hooks import own_stage
from talweg.wrappers.base import OptimizerWrapper
from talweg.wrappers.following import Follower, overwrite


@register
class Lookahead(OptimizerWrapper):
    """Lookahead around any optimizer, as in TensorFlow Addons.

    It keeps a slow copy of each weight, and now and then pulls the weight back towards that copy,
    which steadies a noisy optimizer. After every `sync_period` real updates it does this:

        slow += slow_step_size * (weight - slow)
        weight = slow

    The slow copies start at the weights, and follow when something else sets the weights.

    The paper is Zhang et al., "Lookahead Optimizer: k steps forward, 1 step back" (2019).

    Args:
        optimizer: The optimizer to wrap: any Keras optimizer, or its name.
        sync_period: The number of real updates between two syncs.
        slow_step_size: How far the slow copy moves towards the weight at a sync, in [0, 1].
        name: The wrapper's name.
        **clipping: One of `clipnorm`, `clipvalue` or `global_clipnorm`. It is set on the wrapped
            optimizer, which must not clip already.

    Example:
        >>> sgd = talweg.optimizers.SGD(0.1)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Lookahead(sgd, sync_period=2)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.7 1.4]
    """

    _reads_gradients = False

    def __init__(
        self,
        optimizer: Any,
        sync_period: int = 6,
        slow_step_size: float = 0.5,
        name: str | None = None,
        **clipping: float | None,
    ) -> None:
        super().__init__(optimizer, name, **clipping)
        self.sync_period = checks.integer("sync_period", sync_period, minimum=1)
        self.slow_step_size = checks.fraction("slow_step_size", slow_step_size)
        self._follower: Follower | None = None

    def _accept_setting(self, name: str, old: Any) -> None:
        checks.integer("sync_period", self.sync_period, minimum=1)
        checks.fraction("slow_step_size", self.slow_step_size)

    def _tables_moved_by_rows(self) -> list[Variable]:
        return []

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._slow = [self.add_slot(variable, "slow") for variable in variables]
        for table in self.tables():
            self._notices.slow_path(
                table, "each of Lookahead's syncs visits every row. Raise `sync_period`."
            )

    def start_state(self) -> None:
        super().start_state()
        weights = keras_private.built_variables(self)
        if not native.was_restored(self._slow):
            for weight in weights:
                self._restart(weight)
        self._follower = Follower(self, weights, [[slow] for slow in self._slow])

    def _step(self, pairs: Pairs, context: Context) -> Outcome:
        outcome = self._pass_on(pairs, replace(context, moves_all_rows=True))
        is_due = outcome.is_update & (self._update_count() % self.sync_period == 0)
        self._run_if(is_due, lambda: self._sync(context), context)
        return outcome

    def _sync(self, context: Context) -> None:
        own_stage(self)._catch_up(context.frozen)
        for slow, variable in zip(self._slow, keras_private.built_variables(self), strict=True):
            if not is_overwritten(variable) and id(variable) not in context.frozen:
                old = native.read(slow)
                new = native.lerp(
                    old, native.cast_like(native.read(variable), old), self.slow_step_size
                )
                native.write(slow, new)
                native.write(variable, native.copy(new))

    def _keeps_live_weights(self) -> bool:
        return True

    def _hides_live_weights(self) -> bool:
        return False

    def _follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """Entries that keep their value keep their slow one, as under a callback that prunes."""
        slow = self._slow[self._position(weight)]
        new = native.tensor(value, slow.dtype)
        if not is_whole:
            new = native.where(value == native.read(weight), native.read(slow), new)
        overwrite(slow, new)

    def _restart(self, weight: Variable) -> None:
        overwrite(self._slow[self._position(weight)], native.read(weight))

    def end_fit(self, variables: list[Variable]) -> None:
        if self._follower:
            self._follower.restart_frozen()
        super().end_fit(variables)
