"""Adam and AdamW with the epoch clock built in."""

from typing import Any

from talweg._core.serialization import register
from talweg.engine.facade.epochs import EpochCounting
from talweg.engine.optimizer import RuleOptimizer
from talweg.optimizers.adam import Adam, AdamW


class EpochRuleOptimizer(EpochCounting, RuleOptimizer):
    """Listed before an algorithm's class, makes its schedule see epochs."""

    def __init__(
        self, *arguments: Any, steps_per_epoch: int | None = None, **keywords: Any
    ) -> None:
        super().__init__(*arguments, **keywords)
        self.start_counting(steps_per_epoch)


@register
class EpochAdam(EpochRuleOptimizer, Adam):
    """`Adam` whose learning rate schedule is given the number of finished epochs.

    Use it for a schedule that is written in epochs. It works like `EpochClock(Adam(...))`: the bias
    correction still counts updates. The count is the attribute `epochs`, which can be set and is
    saved with the model.

    For a weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `g * g`. Update number `t` is:

        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Kingma and Ba, "Adam: A Method for Stochastic Optimization" (2015).

    Args:
        *arguments: The arguments of `Adam` from `learning_rate` to `amsgrad`, in the order below.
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
        steps_per_epoch: The number of real updates in an epoch, after which the clock moves by
            itself. If it is None, pass `talweg.callbacks.AdvanceEpoch()` to `fit`, or call
            `finish_epoch()` yourself.
        **keywords: Any of the arguments above by name, and the shared options.

    Example:
        >>> halving = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.EpochAdam(halving)
        >>> optimizer.finish_epoch()
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.95 1.05]
    """


@register
class EpochAdamW(EpochRuleOptimizer, AdamW):
    """`AdamW` whose learning rate schedule is given the number of finished epochs.

    Use it for a schedule that is written in epochs. It works like `EpochClock(AdamW(...))`: the
    bias correction still counts updates. The count is the attribute `epochs`, which can be set and
    is saved with the model.

    For a weight `w` with the gradient `g`, let `m` and `v` be the moving averages of `g` and
    `g * g`. Update number `t` is:

        w -= lr * weight_decay * w
        w -= lr * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    The paper is Loshchilov and Hutter, "Decoupled Weight Decay Regularization" (2019).

    Args:
        *arguments: The arguments of `AdamW` from `learning_rate` to `amsgrad`, in the order below.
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
        steps_per_epoch: The number of real updates in an epoch, after which the clock moves by
            itself. If it is None, pass `talweg.callbacks.AdvanceEpoch()` to `fit`, or call
            `finish_epoch()` yourself.
        **keywords: Any of the arguments above by name, and the shared options.

    Example:
        >>> halving = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
        >>> weight = keras.Variable([1.0, 1.0])
        >>> optimizer = talweg.optimizers.EpochAdamW(halving, weight_decay=1.0)
        >>> optimizer.finish_epoch()
        >>> optimizer.apply([keras.ops.array([3.0, -4.0])], [weight])
        >>> print(weight.numpy().round(3))
        [0.9 1. ]
    """
