"""Keras 2's legacy optimizers, on which the Model Garden and TensorFlow Addons were built."""

from typing import Any

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native
from talweg.engine import RuleOptimizer
from talweg.engine.options import LearningRate
from talweg.optimizers.adagrad import Adagrad
from talweg.optimizers.adam import Adam
from talweg.optimizers.rmsprop import RMSprop
from talweg.optimizers.sgd import SGD


class LegacyRule(RuleOptimizer):
    """Listed after an algorithm's class, adds the options of the legacy base class.

    `lr` stands for `learning_rate`. `decay` divides the rate by `1 + decay * updates`.
    `clipvalue` may come with a clip by norm, and goes first.
    """

    def __init__(self, learning_rate: LearningRate, decay: float = 0.0, **options: Any) -> None:
        clipvalue = options.pop("clipvalue", None)
        super().__init__(options.pop("lr", learning_rate), **options)
        self.decay = checks.non_negative("decay", decay)
        self.clipvalue = None if clipvalue is None else checks.positive("clipvalue", clipvalue)

    lr = RuleOptimizer.learning_rate

    def get_slot(self, variable: Variable, name: str) -> Variable:
        """A variable's piece of state; "m", "v" and "vhat" are the legacy names of the moments."""
        slots = self._parameters[self._position(variable)].slots
        name = {"m": "momentum", "v": "velocity", "vhat": "velocity_hat"}.get(name, name)
        return slots[checks.choice("name", name, list(slots))]

    def step_rate(self, rate: Tensor, updates: Tensor) -> Tensor:
        return rate / (1 + self.decay * updates) if self.decay else rate


@register
class LegacySGD(SGD, LegacyRule):
    """`SGD` with the options of Keras 2's legacy optimizers.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        momentum: The share of the velocity that is kept at each update, in [0, 1].
        nesterov: Whether to look one momentum step ahead.
        **options: The shared options, and Keras 2's. `lr` stands for `learning_rate`, and `decay`
            divides the rate by `1 + decay * updates`. `clipvalue` may come with a clip by norm.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.legacy.LegacySGD(lr=0.1, decay=1.0)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.55 1.6 ]
    """


@register
class LegacyAdam(Adam, LegacyRule):
    """`Adam` with the options of Keras 2's legacy optimizers.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        beta_1: The share of the gradient's moving average that is kept at each update, in [0, 1).
        beta_2: The same for the moving average of its square.
        epsilon: A small number that is added to the root of that average.
        amsgrad: Whether to divide by the largest such average so far.
        rowwise: Whether a table keeps just one such average for each row.
        torch_epsilon: Whether `epsilon` is added after that average's bias correction, as in torch.
        **options: The shared options, and Keras 2's. `lr` stands for `learning_rate`, and `decay`
            divides the rate by `1 + decay * updates`. `clipvalue` may come with a clip by norm.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.legacy.LegacyAdam(lr=0.1, decay=1.0)
        >>> for _ in range(2):
        ...     optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.85 1.15]
    """


@register
class LegacyRMSprop(RMSprop, LegacyRule):
    """Keras 2's legacy `RMSprop`, whose epsilon stands outside the root unless it has momentum.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        rho: The share of the average of the squares that is kept at each update, in [0, 1].
        momentum: The share of the last step that is kept at each update, in [0, 1].
        epsilon: A small number that is added to the root of that average.
        centered: Whether to subtract the square of the gradient's own average from it.
        torch_epsilon: Whether `epsilon` stands outside the root with momentum too, as in torch.
        **options: The shared options, and Keras 2's. `lr` stands for `learning_rate`, and `decay`
            divides the rate by `1 + decay * updates`. `clipvalue` may come with a clip by norm.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.legacy.LegacyRMSprop(0.1, rho=0.75, epsilon=1.0)
        >>> optimizer.apply([keras.ops.array([2.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.9   1.133]
    """

    def root(self, squares: Tensor) -> Tensor:
        return super().root(squares) if self.momentum else native.sqrt(squares) + self.epsilon


@register
class LegacyAdagrad(Adagrad, LegacyRule):
    """Keras 2's legacy `Adagrad`, whose epsilon stands outside the root.

    Args:
        learning_rate: A number, a schedule, or a function without arguments.
        initial_accumulator_value: The value at which the sum of the squared gradients starts.
        epsilon: A small number that is added to the root of that sum.
        rowwise: Whether a table keeps just one such sum for each row.
        torch_epsilon: It changes nothing, as `epsilon` already stands where torch has it.
        **options: The shared options, and Keras 2's. `lr` stands for `learning_rate`, and `decay`
            divides the rate by `1 + decay * updates`. `clipvalue` may come with a clip by norm.

    Example:
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.legacy.LegacyAdagrad(0.1, 16.0, epsilon=1.0)
        >>> optimizer.apply([keras.ops.array([3.0, -3.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.95 1.05]
    """

    def root(self, squares: Tensor) -> Tensor:
        return native.sqrt(squares) + self.epsilon
