"""AMSGrad."""

from typing import Unpack

from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate
from talweg.optimizers.idling import coasting, faded_moments
from talweg.optimizers.moments import MomentOptimizer, updated_moments


@register
class AMSGrad(MomentOptimizer):
    """AMSGrad as its paper gives it, without bias correction.

    It divides by the largest second moment so far, so the divisor of an entry never shrinks. For
    the variant with bias correction, use `Adam(amsgrad=True)`. For a weight `w` with the gradient
    `g`, let `m` and `v` be the moving averages of `g` and `g * g`. An update is:

        v_hat = max(v_hat, v)
        w -= lr * m / (sqrt(v_hat) + epsilon)

    The paper is Reddi et al., "On the Convergence of Adam and Beyond" (2018).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v_hat`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.AMSGrad(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.684 1.316]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.002,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)

    def slots(self) -> dict[str, float]:
        return super().slots() | {"velocity_hat": 0.0}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        new = updated_moments(state, gradient, self.beta_1, self.beta_2)
        peak = new["velocity_hat"] = native.maximum(state["velocity_hat"], new["velocity"])
        change = step.learning_rate * new["momentum"] / (native.sqrt(peak) + self.epsilon)
        return weight - change, new

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        direction = coasting(state, steps, self.beta_1, self.beta_2, self.epsilon)
        return -step.learning_rate * direction, faded_moments(
            state, steps, self.beta_1, self.beta_2
        )


@register
class LazyAMSGrad(AMSGrad):
    """`AMSGrad` with `lazy=True` as its default.

    Use it for a model with large embedding tables. An update changes only the rows of a table that
    the batch has touched, and only their state, so its cost does not grow with the table. All other
    variables are updated as by `AMSGrad`.

    For a weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `g * g`. An update is:

        v_hat = max(v_hat, v)
        w -= lr * m / (sqrt(v_hat) + epsilon)

    The paper is Reddi et al., "On the Convergence of Adam and Beyond" (2018).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v_hat`.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.LazyAMSGrad(0.1)
        >>> optimizer.apply([talweg.Rows([1], [[3.0]])], [table])
        >>> print(table.numpy()[:, 0].round(3))
        [1.    0.684]
    """

    lazy_by_default = True
