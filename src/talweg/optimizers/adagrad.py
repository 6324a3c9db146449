"""Adagrad."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.rowwise import RowwiseRule, squared


@register
class Adagrad(RowwiseRule):
    """Adagrad (Duchi et al., 2011), as `keras.optimizers.Adagrad`.

        a += g * g
        w -= lr * g / sqrt(a + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        initial_accumulator_value: Where `a` starts.
        epsilon: Added inside the root.
        rowwise: Whether tables keep one `a` a row, from the row's mean of `g * g`.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
    """

    rowwise_slots = ("accumulator",)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *,
        rowwise: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.epsilon = checks.non_negative("epsilon", epsilon)
        self.rowwise = checks.flag("rowwise", rowwise)

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def root(self, squares: Tensor) -> Tensor:
        return native.sqrt(squares + self.epsilon)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        accumulator = state["accumulator"] + squared(gradient, step)
        change = step.learning_rate * gradient / self.root(accumulator)
        return weight - change, {"accumulator": accumulator}
