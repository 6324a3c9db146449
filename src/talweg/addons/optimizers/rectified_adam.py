"""`tfa.optimizers.rectified_adam`."""

from talweg import optimizers
from talweg._core.serialization import register_as
from talweg.addons.keras2.numbers import Hyper, takes_tensors
from talweg.addons.keras2.rules import AddonsRule


@register_as("AddonsRectifiedAdam")
@takes_tensors
class RectifiedAdam(AddonsRule, optimizers.RectifiedAdam):
    """RAdam (Liu et al., 2020): Adam that adapts its steps only once it has seen enough gradients.

    Args:
        learning_rate: A number, a schedule, a variable, or a function without arguments.
        beta_1: The decay of the gradient's moving average, in [0, 1).
        beta_2: The decay of the squared gradient's moving average, in [0, 1).
        epsilon: A small number that keeps the divisor above 0.
        weight_decay: Each update takes `learning_rate * weight_decay` of the weight off. It may be
            a schedule.
        amsgrad: Whether to divide by the largest second moment so far.
        sma_threshold: Steps are plain momentum steps until the second moment rests on this many
            samples.
        total_steps: If above 0, the rate warms up and then falls to `min_lr` over this many
            updates.
        warmup_proportion: The share of `total_steps` during which the rate rises.
        min_lr: The rate at the end of `total_steps`.
        name: The optimizer's name.
        torch_epsilon: Not in Addons. Whether `epsilon` is added where torch's RAdam adds it.
        **options: The legacy `lr` and `decay`, and those of `talweg.engine.Options`.

    Example:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = talweg.addons.optimizers.RectifiedAdam(lr=0.1)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> round(float(weight.numpy()[0]), 3)
        0.9
    """

    _name_in_checkpoints = "talweg>RectifiedAdam"
    beta_1 = Hyper(may_vary=True)
    beta_2 = Hyper()
    sma_threshold = Hyper()
