"""Adam and AdamW."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate, OptionsWithoutDecay
from talweg.optimizers.idling import coasting, faded_moments
from talweg.optimizers.moments import (
    MomentOptimizer,
    corrected_epsilon,
    corrected_rate,
    moving_average,
)
from talweg.optimizers.rowwise import RowwiseRule, squared


@register
class Adam(MomentOptimizer, RowwiseRule):
    """Adam, with the numbers of `keras.optimizers.Adam`.

    It divides each entry's step by the usual size of that entry's gradient, and is a good first
    choice for most models. For a weight `w` with the gradient `g`, let `m` and `v` be the moving
    averages of `g` and `g * g`. Update number `t` is:

        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v`, which has no bias correction
            there.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        rowwise: Whether a table keeps just one `v` for each row, made from the row's mean of
            `g * g`. That saves memory. The tables are those that `lazy` selects, or without it the
            variables named "embeddings".
        torch_epsilon: Whether `epsilon` is added after the bias correction of `v`, as in torch and
            optax. It then weighs less in the first steps.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.Adam(0.1)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.9 1.1]
    """

    rowwise_slots = ("velocity", "velocity_hat")

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        rowwise: bool = False,
        torch_epsilon: bool = False,
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)
        self.amsgrad = checks.flag("amsgrad", amsgrad)
        self.rowwise = checks.flag("rowwise", rowwise)
        self.torch_epsilon = checks.flag("torch_epsilon", torch_epsilon)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"velocity_hat": 0.0} if self.amsgrad else {})

    def prepare(self, scalars: State, step: Step) -> State:
        shared = {"rate": corrected_rate(step, self.beta_1, self.beta_2)}
        if self.torch_epsilon:
            shared["torch_epsilon"] = corrected_epsilon(step, self.beta_2, self.epsilon)
        return shared

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        velocity = moving_average(state["velocity"], squared(gradient, step), self.beta_2)
        momentum = moving_average(state["momentum"], gradient, self.beta_1)
        new = {"momentum": momentum, "velocity": velocity}
        if self.amsgrad:
            velocity = new["velocity_hat"] = native.maximum(state["velocity_hat"], velocity)
        epsilon = step.shared.get("torch_epsilon", self.epsilon)
        change = step.shared["rate"] * momentum / (native.sqrt(velocity) + epsilon)
        return weight - change, new

    def idle(self, state: State, steps: Tensor, step: Step) -> tuple[Tensor | None, State]:
        epsilon = step.shared.get("torch_epsilon", self.epsilon)
        direction = coasting(state, steps, self.beta_1, self.beta_2, epsilon)
        return -step.shared["rate"] * direction, faded_moments(
            state, steps, self.beta_1, self.beta_2
        )


@register
class LazyAdam(Adam):
    """`Adam` with `lazy=True` as its default.

    Use it for a model with large embedding tables. An update changes only the rows of a table that
    the batch has touched, and only their state, so its cost does not grow with the table. All other
    variables are updated as by `Adam`.

    For a weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `g * g`. Update number `t` is:

        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v`, which has no bias correction
            there.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        rowwise: Whether a table keeps just one `v` for each row, made from the row's mean of
            `g * g`. That saves memory. The tables are those that `lazy` selects, or without it the
            variables named "embeddings".
        torch_epsilon: Whether `epsilon` is added after the bias correction of `v`, as in torch and
            optax. It then weighs less in the first steps.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> table = keras.Variable(np.ones((2, 1), "float32"), name="embeddings")
        >>> optimizer = talweg.optimizers.LazyAdam(0.1)
        >>> optimizer.apply([talweg.Rows([1], [[3.0]])], [table])
        >>> print(table.numpy()[:, 0].round(3))
        [1.  0.9]
    """

    lazy_by_default = True


@register
class AdamW(Adam):
    """`Adam` with decoupled weight decay, with the numbers of `keras.optimizers.AdamW`.

    The decay shrinks the weights directly, and does not pass through the gradient. This is the
    usual choice for transformers. For a weight `w` with the gradient `g`, let `m` and `v` be the
    moving averages of `g` and `g * g`. Update number `t` is:

        w -= lr * weight_decay * w
        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        weight_decay: The strength of the decay, 0 or more.
        beta_1: The share of `m` that is kept at each update, in [0, 1).
        beta_2: The share of `v` that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of `v`, which has no bias correction
            there.
        amsgrad: Whether to divide by the largest `v` so far, in place of the current one.
        rowwise: Whether a table keeps just one `v` for each row, made from the row's mean of
            `g * g`. That saves memory. The tables are those that `lazy` selects, or without it the
            variables named "embeddings".
        torch_epsilon: Whether `epsilon` is added after the bias correction of `v`, as in torch and
            optax. It then weighs less in the first steps.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.AdamW(0.1, weight_decay=0.5)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.05]
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        *,
        rowwise: bool = False,
        torch_epsilon: bool = False,
        **options: Unpack[OptionsWithoutDecay],
    ) -> None:
        decay = checks.non_negative("weight_decay", weight_decay)
        super().__init__(
            learning_rate,
            beta_1,
            beta_2,
            epsilon,
            amsgrad,
            rowwise=rowwise,
            torch_epsilon=torch_epsilon,
            weight_decay=decay,
            **options,
        )
