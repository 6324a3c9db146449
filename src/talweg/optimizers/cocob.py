"""COCOB."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.legacy import LegacyRule


@register
class COCOB(LegacyRule):
    """Continuous coin betting (Orabona and Tommasi, 2017), which needs no learning rate.

    Each weight stands at its start plus a bet. With `L` the largest `abs(g)` so far:

        reward = max(reward - g * bet, 0)
        bet = -sum(g) / (L * max(sum(abs(g)) + L, alpha * L)) * (L + reward)

    Args:
        alpha: 1 or more; the first bets are about `1 / alpha` each.
        use_locking: Addons' argument; as there, it has no effect.
        learning_rate: A factor on each step, for Keras's callbacks. The algorithm has 1.
        **options: `lazy` and Keras's base options.
    """

    exact_slots = ("bet",)

    def __init__(
        self,
        alpha: float = 100.0,
        use_locking: bool = False,
        name: str | None = None,
        *,
        learning_rate: LearningRate = 1.0,
        **options: Any,
    ) -> None:
        if "lr" in options:
            checks.reject("lr", options["lr"], "left out: COCOB has no learning rate")
        super().__init__(learning_rate, name=name, **options)
        if checks.finite("alpha", alpha) < 1:
            checks.reject("alpha", alpha, "1 or more")
        self.alpha = float(alpha)
        self.use_locking = checks.flag("use_locking", use_locking)

    def slots(self) -> dict[str, float]:
        return {"largest": 1e-8, "sum": 0.0, "absolute_sum": 0.0, "reward": 0.0, "bet": 0.0}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        size = native.absolute(gradient)
        largest = native.maximum(state["largest"], size)
        new = {
            "largest": largest,
            "sum": state["sum"] + gradient,
            "absolute_sum": state["absolute_sum"] + size,
            "reward": native.maximum(state["reward"] - gradient * state["bet"], 0.0),
        }
        seen = native.maximum(new["absolute_sum"] + largest, self.alpha * largest)
        new["bet"] = -new["sum"] / seen * (1 + new["reward"] / largest)
        return weight + step.learning_rate * (new["bet"] - state["bet"]), new
