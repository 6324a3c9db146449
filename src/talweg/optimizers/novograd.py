"""NovoGrad."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine import Slot, State, Step
from talweg.engine.options import LearningRate
from talweg.engine.step import Traits
from talweg.optimizers.legacy import LegacyRule
from talweg.optimizers.moments import MomentOptimizer, moving_average


@register
class NovoGrad(MomentOptimizer, LegacyRule):
    """NovoGrad (Ginsburg et al., 2019), as in TensorFlow Addons.

    With `v` the moving average of each tensor's squared gradient norm, from its first value:

        u = beta_1 * u - lr * (g / (sqrt(v) + epsilon) + weight_decay * w)
        w += u

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: The momentum, in [0, 1).
        beta_2: The decay of `v`, in [0, 1).
        grad_averaging: Whether to scale the bracket by `1 - beta_1`, from the second step on.
        amsgrad: Whether to divide by the largest `v` so far.
        **options: Keras's base options, and the legacy `lr` and `decay`.
    """

    whole_tensor_need = "the norm of each whole gradient"

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float = 0.0,
        grad_averaging: bool = False,
        amsgrad: bool = False,
        name: str | None = None,
        **options: Any,
    ) -> None:
        options |= {"weight_decay": weight_decay, "name": name}
        super().__init__(learning_rate, beta_1, beta_2, epsilon or 1e-7, **options)
        self.grad_averaging = checks.flag("grad_averaging", grad_averaging)
        self.amsgrad = checks.flag("amsgrad", amsgrad)

    def slots_of(self, variable: Variable, traits: Traits) -> dict[str, Slot]:
        norms = ["velocity", *["velocity_hat"] * self.amsgrad]
        return {"momentum": Slot()} | dict.fromkeys(norms, Slot(shape=()))

    def decay_share(self, weight_decay: Tensor, step: Step) -> None:
        return None

    def prepare(self, scalars: State, step: Step) -> State:
        is_later = native.cast_like(step.number > 1, step.number)
        damping = self.beta_1 * is_later if self.grad_averaging else 0.0
        return {"rate": step.learning_rate * (1 - damping), "beta_2": self.beta_2 * is_later}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        square = native.total(gradient * gradient)
        velocity = moving_average(state["velocity"], square, step.shared["beta_2"])
        new = {"velocity": velocity}
        if self.amsgrad:
            velocity = new["velocity_hat"] = native.maximum(state["velocity_hat"], velocity)
        push = step.with_decay(gradient / (native.sqrt(velocity) + self.epsilon), weight)
        new["momentum"] = self.beta_1 * state["momentum"] - step.shared["rate"] * push
        return weight + new["momentum"], new
