"""Muon."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, Self, Unpack

import keras

from talweg._core import checks
from talweg._core.paths import path_matches, some_paths
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer, Slot, State, Step, tables
from talweg.engine.options import LearningRate, OptionsWithoutDecay
from talweg.engine.step import Traits
from talweg.optimizers.layerwise import norm
from talweg.optimizers.matrices.guessing import doubtful, guessed_matrix
from talweg.optimizers.matrices.routing import Routing
from talweg.optimizers.moments import corrected_epsilon, corrected_rate, updated_moments

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)


def orthogonalized(matrix: Tensor, steps: int) -> Tensor:
    """Push every singular value towards 1, by a quintic Newton-Schulz iteration.

    A tensor of rank 3 is a stack of matrices, each of which is taken alone.
    The products take a device's default precision, as the iteration was designed for bfloat16.
    """
    a, b, c = _NEWTON_SCHULZ
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    if len(matrix.shape) == 2:
        size, product = norm(matrix), "ki,kj->ij" if is_tall else "ik,jk->ij"
    else:
        size = native.sqrt(keras.ops.sum(matrix * matrix, axis=(1, 2), keepdims=True))
        product = "ski,skj->sij" if is_tall else "sik,sjk->sij"
    matrix = matrix / (size + 1e-7)
    for _ in range(steps):
        gram = native.einsum(product, matrix, matrix)
        factor = b * gram + c * (gram @ gram)
        matrix = a * matrix + (matrix @ factor if is_tall else factor @ matrix)
    return matrix


@register
class Muon(RuleOptimizer):
    """Muon for the kernels of a model, and AdamW for its biases, norms and embeddings.

    Muon takes a dense, convolution or attention kernel `w` as a matrix of inputs by outputs. It
    orthogonalizes the momentum of that matrix, which means that it pushes all singular values
    towards 1. After the weight decay, an update is:

        w -= lr * rms_rate * sqrt(max(inputs, outputs)) * orthogonalized(momentum)

    That scale lets it share the learning rate and the weight decay of AdamW.

    Create it with `Muon.for_model`, which reads the inputs and outputs from the layers. Plain
    `Muon()` sees only paths and shapes. It cannot tell which kernel is the output head, and it
    warns where it doubts its other guesses.

    Muon is described in Jordan et al., "Muon: An optimizer for hidden layers in neural networks"
    (2024). The scale is from Liu et al., "Muon is Scalable for LLM Training" (2025).

    Args:
        learning_rate: The rate `lr`: a number, a schedule, or a function without arguments.
        weight_decay: The decoupled weight decay, for Muon and AdamW alike.
        momentum: The share of a kernel's momentum that is kept at each update, in [0, 1).
        nesterov: Whether to look one momentum step ahead.
        ns_steps: The number of Newton-Schulz iterations that orthogonalize a matrix.
        rms_rate: The root mean square of a kernel's step at a learning rate of 1.
        exclude_layers: Regular expressions for the paths of kernels that AdamW should train too.
        adam_lr_ratio: AdamW's rate, as a multiple of `learning_rate`.
        adam_beta_1: The share of AdamW's first moment that is kept at each update, in [0, 1).
        adam_beta_2: The share of AdamW's second moment that is kept at each update, in [0, 1).
        epsilon: A small number that is added to the root of AdamW's second moment.
        torch_epsilon: Whether it is added after that moment's bias correction, as in torch's AdamW.
        **options: The shared options, which every rule takes as keywords.

    Example:
        >>> kernel = keras.Variable(np.eye(2, dtype="float32"), name="kernel")
        >>> optimizer = talweg.optimizers.Muon(0.5, weight_decay=0.0)
        >>> optimizer.apply([keras.ops.array([[3.0, 0.0], [0.0, -4.0]])], [kernel])
        >>> print(kernel.numpy().diagonal().round(3))
        [0.898 1.158]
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
        *,
        torch_epsilon: bool = False,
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
        self.torch_epsilon = checks.flag("torch_epsilon", torch_epsilon)
        self._routing: Routing | None = None

    @classmethod
    def for_model(cls, model: Any, **arguments: Any) -> Self:
        """A `Muon` that reads from the model's layers which weights are matrices, and saves that.

        Muon gets the kernels of dense, einsum, convolution and recurrent layers, and their LoRA
        factors. Each expert of a stack, and each group of a convolution, is a matrix of its own.
        AdamW gets the output heads, embeddings, norms, biases and all else.

        Args:
            model: A built Keras model. Layers may still be unfrozen, or be given LoRA.
            **arguments: Those of `Muon`. A subclassed model has no graph that shows its head, so
                its last layer is taken for it, with a warning, unless `exclude_layers` is given.

        Example:
            >>> heads = keras.layers.EinsumDense("bd,ndh->bnh", (2, 3))
            >>> layers = [heads, keras.layers.Flatten(), keras.layers.Dense(4)]
            >>> model = keras.Sequential([keras.Input((8,)), *layers])
            >>> optimizer = talweg.optimizers.Muon.for_model(model, learning_rate=0.01)
            >>> [optimizer.matrix_shape(weight) for weight in model.weights]
            [(8, 6), None, None]
        """
        optimizer = cls(**arguments)
        optimizer._routing = Routing.of(model, optimizer.exclude_layers, optimizer._notices.warn)
        return optimizer

    def matrix_shape(self, variable: Variable) -> tuple[int, int] | None:
        """Tell whether Muon trains a variable, and as which matrix.

        Args:
            variable: One of the model's weights.

        Returns:
            The (inputs, outputs) of each matrix in the variable, or None if AdamW trains it.
        """
        if self._is_left_out(variable):
            return None
        if self._routing is None:
            return guessed_matrix(variable)
        layout = self._routing.layout_of(variable)
        return layout.matrix if layout else None

    def _is_left_out(self, variable: Variable) -> bool:
        return path_matches(variable, self.exclude_layers) or tables.is_table(variable, self.lazy)

    def build_state(self, variables: list[Variable]) -> None:
        if self._routing is not None:
            if strangers := [v for v in self._routing.bind(variables) if not self._is_left_out(v)]:
                self._notices.warn(
                    f"Muon gives {some_paths(strangers)} to AdamW, as it does not find them in the "
                    "model that it was made for. Call `Muon.for_model` on the model that you train."
                )
        elif type(self).matrix_shape is Muon.matrix_shape:  # else the guess is not this one
            doubts = [v for v in doubtful(variables) if not self._is_left_out(v)]
            if doubts:
                self._notices.warn(
                    "Muon guesses a kernel's inputs and outputs from its path and shape, and is "
                    f"probably wrong about {some_paths(doubts)}. Create it with "
                    "`Muon.for_model(model, ...)`, which reads them from the layers."
                )
        super().build_state(variables)

    def traits(self, variable: Variable) -> Traits:
        if not (shape := self.matrix_shape(variable)):
            return {}
        traits: Traits = {"matrix": shape, "element_wise": False}
        layout = self._routing.layout_of(variable) if self._routing else None
        if layout and layout.matrix == shape and not layout.is_plain:
            traits["layout"] = layout
        return traits

    def _algorithm_of(self, traits: Traits) -> tuple[str, float]:
        return ("Muon", 1.0) if "matrix" in traits else ("AdamW", self.adam_lr_ratio)

    def slots_of(self, variable: Variable, traits: Traits) -> dict[str, Slot]:
        return {"momentum": Slot()} | ({} if "matrix" in traits else {"velocity": Slot()})

    def prepare(self, scalars: State, step: Step) -> State:
        rate = corrected_rate(step, self.adam_beta_1, self.adam_beta_2)
        shared = {"adam_rate": rate * self.adam_lr_ratio}
        if self.torch_epsilon:
            shared["torch_epsilon"] = corrected_epsilon(step, self.adam_beta_2, self.epsilon)
        return shared

    def rule(
        self, gradient: Tensor, weight: Tensor, state: State, step: Step
    ) -> tuple[Tensor, State]:
        if "matrix" not in step.traits:
            new = updated_moments(state, gradient, self.adam_beta_1, self.adam_beta_2)
            spread = native.sqrt(new["velocity"]) + step.shared.get("torch_epsilon", self.epsilon)
            return weight - step.shared["adam_rate"] * new["momentum"] / spread, new
        shape = step.traits["matrix"]
        momentum = self.momentum * state["momentum"] + gradient
        ahead = self.momentum * momentum + gradient if self.nesterov else momentum
        if layout := step.traits.get("layout"):
            direction = layout.map_matrices(partial(orthogonalized, steps=self.ns_steps), ahead)
        else:
            direction = orthogonalized(native.reshape(ahead, shape), self.ns_steps)
        rate = step.learning_rate * (self.rms_rate * math.sqrt(max(shape)))
        return weight - rate * native.reshape(direction, weight.shape), {"momentum": momentum}

    def get_config(self) -> dict[str, Any]:
        routing = {"routing": self._routing.get_config()} if self._routing else {}
        return super().get_config() | routing

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        routing = config.pop("routing", None)
        optimizer = super().from_config(config, custom_objects)
        optimizer._routing = Routing.from_config(routing) if routing else None
        return optimizer
