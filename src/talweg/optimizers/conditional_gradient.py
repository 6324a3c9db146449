"""The conditional gradient method."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.options import LearningRate, checked_learning_rate
from talweg.engine.rule import current_value
from talweg.optimizers.layerwise import norm
from talweg.optimizers.legacy import LegacyRule


@register
class ConditionalGradient(LegacyRule):
    """Frank-Wolfe steps within a norm ball (Ravi et al., 2018), as in TensorFlow Addons.

        w = lr * w - (1 - lr) * lambda_ * s

    Args:
        learning_rate: The fraction of the weights that is **kept**, such as 0.99.
        lambda_: The ball's radius: a number, a schedule, or a function without arguments.
        epsilon: Added to the Frobenius norm.
        ord: With "fro", `s` is `g / norm(g)`. With "nuclear", it is the product of the top
            singular vectors of `g`, as a matrix whose columns are its last axis.
        **options: Keras's base options, and the legacy `lr` and `decay`.
    """

    whole_tensor_need = "the norm of each whole gradient"

    def __init__(
        self,
        learning_rate: LearningRate,
        lambda_: LearningRate = 0.01,
        epsilon: float = 1e-7,
        ord: str = "fro",
        name: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(learning_rate, name=name, **options)
        self.lambda_ = checked_learning_rate(lambda_, "lambda_")
        self.epsilon = checks.positive("epsilon", epsilon or 1e-7)
        self.ord = checks.choice("ord", ord, ["fro", "nuclear"])

    def prepare(self, scalars: State, step: Step) -> State:
        radius = current_value(self.lambda_, step.updates, working_dtype(step.number))
        return {"reach": (1 - step.learning_rate) * radius}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        if self.ord == "fro":
            vertex = gradient / (norm(gradient) + self.epsilon)
        else:
            columns = weight.shape[-1] if len(weight.shape) else 1
            left, values, right = native.svd(native.reshape(gradient, (-1, columns)))
            # The vectors of a zero matrix are arbitrary.
            vertex = native.reshape(left[:, :1] * right[:, 0], weight.shape) * native.sign(
                values[0]
            )
        return step.learning_rate * weight - step.shared["reach"] * vertex, state
