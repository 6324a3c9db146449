"""Lookahead."""

from dataclasses import replace
from typing import Any, NamedTuple

from talweg._core import checks
from talweg._core.memory import overwrite
from talweg._core.serialization import register
from talweg._core.variables import is_overwritten
from talweg.backend import Tensor, Variable, native
from talweg.engine.chain.context import Context, Outcome
from talweg.engine.chain.stage import Stage
from talweg.engine.gradients import Pairs
from talweg.engine.state.following import Follower
from talweg.wrappers.base import OptimizerWrapper


class Sync(NamedTuple):
    period: int
    step_size: float


class LookaheadStage(Stage):
    """`slow` has the slow copies, by the `id` of their weights."""

    reads_gradients = False
    settings: Sync
    slow: dict[int, Variable]
    follower: Follower | None = None

    def start(self, new_weights: list[Variable]) -> None:
        if self.follower:
            self.follower.restart_frozen()
        if not native.was_restored([self.slow[id(weight)] for weight in new_weights]):
            for weight in new_weights:
                self.restart(weight)
        self.follower = Follower(self, self.weights, [[self.slow[id(w)]] for w in self.weights])

    def step(self, pairs: Pairs, context: Context) -> Outcome:
        outcome = self.pass_on(pairs, replace(context, moves_all_rows=True))
        is_due = outcome.is_update & (self.update_count() % self.settings.period == 0)
        self.run_if(is_due, lambda: self._sync(context.frozen), context)
        return outcome

    def _sync(self, frozen: frozenset[int]) -> None:
        self.outside.settle(frozen)
        for weight in self.weights:
            if not is_overwritten(weight) and id(weight) not in frozen:
                old = native.read(slow := self.slow[id(weight)])
                fast = native.cast_like(native.read(weight), old)
                new = native.lerp(old, fast, self.settings.step_size)
                native.write(slow, new)
                native.write(weight, native.copy(new))

    def quiet_tables(self) -> list[Variable]:
        return []

    def hides_live_weights(self) -> bool:
        return False

    def follow(self, weight: Variable, value: Tensor, is_whole: bool) -> None:
        """Entries that keep their value keep their slow one, as under a callback that prunes."""
        slow = self.slow[id(weight)]
        new = native.tensor(value, slow.dtype)
        if not is_whole:
            new = native.where(value == native.read(weight), native.read(slow), new)
        overwrite(slow, new)

    def restart(self, weight: Variable) -> None:
        overwrite(self.slow[id(weight)], native.read(weight))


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

    _stage: LookaheadStage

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

    def _accept_setting(self, name: str, old: Any) -> None:
        checks.integer("sync_period", self.sync_period, minimum=1)
        checks.fraction("slow_step_size", self.slow_step_size)

    def _stage_around(self, inner: Stage) -> Stage:
        return LookaheadStage(self._supplies(), inner)

    def _configure(self) -> None:
        self._stage.settings = Sync(self.sync_period, self.slow_step_size)

    def build_state(self, variables: list[Variable]) -> None:
        super().build_state(variables)
        self._stage.slow = {id(weight): self.add_slot(weight, "slow") for weight in variables}
        for table in self.tables():
            self._notices.slow_path(
                table, "each of Lookahead's syncs visits every row. Raise `sync_period`."
            )

    def start_state(self) -> None:
        super().start_state()
        self._stage.start(self._stage.weights)

    def _keeps_live_weights(self) -> bool:
        return True

    def end_fit(self, variables: list[Variable]) -> None:
        if self._stage.follower:
            self._stage.follower.restart_frozen()
        super().end_fit(variables)
