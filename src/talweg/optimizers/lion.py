"""Lion."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, RuleOptimizer, State, Step
from talweg.engine.options import LearningRate


@register
class Lion(RuleOptimizer):
    """Lion (Chen et al., 2023), as `keras.optimizers.Lion`.

        w -= lr * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Args:
        learning_rate: A number, a schedule, or a function without arguments. Every entry moves by
            this much, so it should be 3 to 10 times smaller than AdamW's.
        beta_1: The share of `m` in the direction, in (0, 1].
        beta_2: The decay of `m`, in [0, 1].
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> talweg.optimizers.Lion(0.25, lazy=True).apply([talweg.Rows([1], [[3.0]])], [table])
        >>> table.numpy().tolist()
        [[1.0], [0.75]]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, **options)
        self.beta_1 = checks.positive("beta_1", checks.fraction("beta_1", beta_1))
        self.beta_2 = checks.fraction("beta_2", beta_2)

    def slots(self) -> dict[str, float]:
        return {"momentum": 0.0}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        def blended(beta: float) -> Tensor:
            return state["momentum"] * beta + gradient * (1 - beta)

        direction = blended(self.beta_1)
        # torch's sign of a NaN is 0, which would freeze the weight and hide the cause.
        change = native.where(native.isfinite(direction), native.sign(direction), direction)
        return weight - step.learning_rate * change, {"momentum": blended(self.beta_2)}
