"""The conditional gradient method."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg._core.variables import working_dtype
from talweg.backend import Tensor, native
from talweg.engine import State, Step
from talweg.engine.chain.rate import current_value
from talweg.engine.options import LearningRate, checked_learning_rate
from talweg.optimizers.layerwise import norm
from talweg.optimizers.legacy import LegacyRule


@register
class ConditionalGradient(LegacyRule):
    """Frank-Wolfe steps within a ball of a given norm, as in TensorFlow Addons.

    Use it to draw each weight tensor into a ball of the radius `lambda_`. For a weight `w` with the
    gradient `g`, let `s` be the direction of `g`, as `ord` defines it. An update is:

        w = lr * w - (1 - lr) * lambda_ * s

    It needs the norm of each whole gradient, so it takes neither `lazy`, `cautious` nor
    `state_dtype`.

    The paper is Ravi et al., "Constrained Deep Learning using Conditional Gradient and
    Applications in Computer Vision" (2018).

    Args:
        learning_rate: `lr`, which here is the share of the weights that is **kept**, such as 0.99.
            It is a number, a schedule, or a function without arguments.
        lambda_: The radius of the ball: a number, a schedule, or a function without arguments.
        epsilon: A small number that is added to the Frobenius norm.
        ord: With "fro", `s` is `g / norm(g)`. With "nuclear", `s` is the product of the top
            singular vectors of `g`, taken as a matrix whose columns are its last axis.
        name: The optimizer's name.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.ConditionalGradient(0.9, lambda_=1.0)
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.84 0.98]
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
