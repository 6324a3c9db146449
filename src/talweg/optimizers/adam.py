"""Adam and AdamW."""

from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.engine import Options, State, Step
from talweg.engine.options import LearningRate, OptionsWithoutDecay
from talweg.optimizers.moments import MomentOptimizer, corrected_rate, moving_average
from talweg.optimizers.rowwise import RowwiseRule, squared


@register
class Adam(MomentOptimizer, RowwiseRule):
    """Adam (Kingma and Ba, 2015), as `keras.optimizers.Adam`.

    With `m` and `v` the moving averages of `g` and `g * g`:

        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: The decay of `m`, in [0, 1).
        beta_2: The decay of `v`, in [0, 1).
        epsilon: Added to the root of the uncorrected `v`.
        amsgrad: Whether to divide by the largest `v` so far.
        rowwise: Whether tables keep one `v` a row, from the row's mean of `g * g`.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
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
        **options: Unpack[Options],
    ) -> None:
        super().__init__(learning_rate, beta_1, beta_2, epsilon, **options)
        self.amsgrad = checks.flag("amsgrad", amsgrad)
        self.rowwise = checks.flag("rowwise", rowwise)

    def slots(self) -> dict[str, float]:
        return super().slots() | ({"velocity_hat": 0.0} if self.amsgrad else {})

    def prepare(self, scalars: State, step: Step) -> State:
        return {"rate": corrected_rate(step, self.beta_1, self.beta_2)}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        velocity = moving_average(state["velocity"], squared(gradient, step), self.beta_2)
        momentum = moving_average(state["momentum"], gradient, self.beta_1)
        new = {"momentum": momentum, "velocity": velocity}
        if self.amsgrad:
            velocity = new["velocity_hat"] = native.maximum(state["velocity_hat"], velocity)
        change = step.shared["rate"] * momentum / (native.sqrt(velocity) + self.epsilon)
        return weight - change, new


@register
class LazyAdam(Adam):
    """`Adam` with `lazy=True`: only the touched rows of embedding tables are updated.

    Example:
        >>> model = keras.Sequential([talweg.layers.SparseEmbedding(1000, 1)])
        >>> model.compile(optimizer=talweg.optimizers.LazyAdam(1e-3), loss="mse")
        >>> history = model.fit(np.array([3, 1, 4]), np.ones((3, 1)), verbose=0)
    """

    lazy_by_default = True


@register
class AdamW(Adam):
    """`Adam` with decoupled weight decay (Loshchilov and Hutter, 2019), as Keras's `AdamW`.

    Each update begins with `w -= lr * weight_decay * w`. The other arguments are `Adam`'s.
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
            weight_decay=decay,
            **options,
        )
