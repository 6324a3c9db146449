"""Adagrad."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.accumulators import SummingRule
from talweg.optimizers.rowwise import RowwiseRule, squared


@register
class Adagrad(SummingRule, RowwiseRule):
    """Adagrad, with the numbers of `keras.optimizers.Adagrad`.

    It shortens the steps of an entry as that entry's gradients add up, so rarely seen entries keep
    long steps. That suits embedding tables. For a weight `w` with the gradient `g`, an update is:

        a += g * g
        w -= lr * g / sqrt(a + epsilon)

    The paper is Duchi et al., "Adaptive Subgradient Methods for Online Learning and Stochastic
    Optimization" (2011).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        initial_accumulator_value: The value at which `a` starts. For a table, pass 0: the default
            is far above its squared gradients, which `fit` points out at its end.
        epsilon: A small number that is added inside the root.
        rowwise: Whether a table keeps just one `a` for each row, made from the row's mean of
            `g * g`. That saves memory. The tables are those that `lazy` selects, or without it the
            variables named "embeddings".
        torch_epsilon: Whether `epsilon` is added outside the root instead, as in torch.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Adagrad(0.1, initial_accumulator_value=16.0)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.94  1.071]
    """

    rowwise_slots = ("accumulator",)

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        initial_accumulator_value: float = 0.1,
        epsilon: float = 1e-7,
        *,
        rowwise: bool = False,
        torch_epsilon: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.initial_accumulator_value = checks.non_negative(
            "initial_accumulator_value", initial_accumulator_value
        )
        self.epsilon = checks.non_negative("epsilon", epsilon)
        self.rowwise = checks.flag("rowwise", rowwise)
        self.torch_epsilon = checks.flag("torch_epsilon", torch_epsilon)

    def slots(self) -> dict[str, float]:
        return {"accumulator": self.initial_accumulator_value}

    def root(self, squares: Tensor) -> Tensor:
        if self.torch_epsilon:
            return native.sqrt(squares) + self.epsilon
        return native.sqrt(squares + self.epsilon)

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        accumulator = state["accumulator"] + squared(gradient, step)
        change = step.learning_rate * gradient / self.root(accumulator)
        return weight - change, {"accumulator": accumulator}
