"""Muon."""

import math
import re
from collections.abc import Sequence
from typing import Unpack

from talweg._core import checks
from talweg._core.serialization import register
from talweg._core.variables import path_of
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer, Slot, State, Step, tables
from talweg.engine.exclusions import path_matches
from talweg.engine.options import LearningRate, OptionsWithoutDecay
from talweg.engine.step import Traits
from talweg.optimizers.layerwise import norm
from talweg.optimizers.moments import corrected_rate, updated_moments

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_NOT_A_KERNEL = re.compile(r"embedding|(bias|gamma|beta|scale|alpha)$", re.IGNORECASE)
# These have the shape (inputs, heads, head size). All other kernels end in their one output axis.
_SPLIT_INTO_HEADS = re.compile(r"(^|/)(query|key|value|gate)(_dense|_proj)?/kernel$")


def orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """Push every singular value towards 1, by a quintic Newton-Schulz iteration.

    The products take a device's default precision, as the iteration was designed for bfloat16.
    """
    a, b, c = _NEWTON_SCHULZ
    is_tall = matrix.shape[0] > matrix.shape[1]
    matrix = matrix / (norm(matrix) + 1e-7)
    for _ in range(steps):
        gram = native.einsum("ki,kj->ij" if is_tall else "ik,jk->ij", matrix, matrix)
        factor = b * gram + c * (gram @ gram)
        matrix = a * matrix + (matrix @ factor if is_tall else factor @ matrix)
    return matrix


@register
class Muon(RuleOptimizer):
    """Muon (Jordan et al., 2024) for kernels, and AdamW for biases, norms and embeddings.

    A dense, convolution or attention kernel is taken as a matrix of inputs by outputs:

        w -= lr * rms_rate * sqrt(max(inputs, outputs)) * orthogonalized(momentum)

    That scale (Liu et al., 2025) lets it share AdamW's learning rate and weight decay.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        weight_decay: Decoupled, for both parts.
        momentum: In [0, 1).
        nesterov: Whether to look one momentum step ahead.
        ns_steps: The Newton-Schulz iterations.
        rms_rate: The size of a kernel's step, in root mean square, at a rate of 1.
        exclude_layers: Regular expressions for the paths of kernels that go to AdamW too.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        epsilon: AdamW's, like `adam_beta_1` and `adam_beta_2`.
        **options: `lazy` and Keras's base options; see `talweg.engine.Options`.
    """

    def __init__(
        self,
        learning_rate: LearningRate = 0.001,
        weight_decay: float = 0.004,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_steps: int = 5,
        rms_rate: float = 0.2,
        exclude_layers: Sequence[str] | None = None,
        adam_lr_ratio: float = 1.0,
        adam_beta_1: float = 0.9,
        adam_beta_2: float = 0.999,
        epsilon: float = 1e-7,
        **options: Unpack[OptionsWithoutDecay],
    ) -> None:
        super().__init__(learning_rate, weight_decay=weight_decay, **options)
        self.momentum = checks.below_one("momentum", momentum)
        self.nesterov = checks.flag("nesterov", nesterov)
        self.ns_steps = checks.integer("ns_steps", ns_steps, minimum=1)
        self.rms_rate = checks.positive("rms_rate", rms_rate)
        self.exclude_layers = checks.patterns("exclude_layers", exclude_layers)
        self.adam_lr_ratio = checks.non_negative("adam_lr_ratio", adam_lr_ratio)
        self.adam_beta_1 = checks.below_one("adam_beta_1", adam_beta_1)
        self.adam_beta_2 = checks.below_one("adam_beta_2", adam_beta_2)
        self.epsilon = checks.non_negative("epsilon", epsilon)

    def matrix_shape(self, variable: Variable) -> tuple[int, int] | None:
        """A kernel's (inputs, outputs); None for a variable that AdamW trains."""
        shape, path = tuple(variable.shape), path_of(variable)
        if _NOT_A_KERNEL.search(path) or path_matches(variable, self.exclude_layers):
            return None
        split = 1 if len(shape) == 3 and _SPLIT_INTO_HEADS.search(path) else -1
        inputs, outputs = math.prod(shape[:split]), math.prod(shape[split:])
        is_matrix = min(inputs, outputs) > 1 and not tables.is_table(variable, self.lazy)
        return (inputs, outputs) if is_matrix else None

    def traits(self, variable: Variable) -> Traits:
        shape = self.matrix_shape(variable)
        return {"matrix": shape, "element_wise": False} if shape else {}

    def slots_of(self, variable: Variable, traits: Traits) -> dict[str, Slot]:
        return {"momentum": Slot()} | ({} if "matrix" in traits else {"velocity": Slot()})

    def prepare(self, scalars: State, step: Step) -> State:
        rate = corrected_rate(step, self.adam_beta_1, self.adam_beta_2)
        return {"adam_rate": rate * self.adam_lr_ratio}

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        if "matrix" not in step.traits:
            new = updated_moments(state, gradient, self.adam_beta_1, self.adam_beta_2)
            spread = native.sqrt(new["velocity"]) + self.epsilon
            return weight - step.shared["adam_rate"] * new["momentum"] / spread, new
        shape = step.traits["matrix"]
        momentum = self.momentum * state["momentum"] + gradient
        ahead = self.momentum * momentum + gradient if self.nesterov else momentum
        direction = orthogonalized(native.reshape(ahead, shape), self.ns_steps)
        rate = step.learning_rate * (self.rms_rate * math.sqrt(max(shape)))
        return weight - rate * native.reshape(direction, weight.shape), {"momentum": momentum}
