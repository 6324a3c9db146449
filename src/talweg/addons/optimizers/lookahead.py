"""`tfa.optimizers.lookahead`."""

from talweg import optimizers
from talweg._core.serialization import register_as
from talweg.addons.keras2.growing import LookaheadGrowth
from talweg.addons.keras2.numbers import takes_tensors
from talweg.addons.keras2.wrappers import AddonsWrapper
from talweg.backend import Variable


@register_as("AddonsLookahead")
@takes_tensors
class Lookahead(AddonsWrapper, optimizers.Lookahead):
    """Lookahead (Zhang et al., 2019): every few updates, go part of the way back to slow weights.

    Args:
        optimizer: Any Keras optimizer, or its name.
        sync_period: The number of updates between two such syncs.
        slow_step_size: The share of the way since the last sync that is kept, in [0, 1].
        name: The optimizer's name.
        **clipping: A clip option, which is set on the optimizer within.

    Example:
        >>> weight = keras.Variable([1.0])
        >>> optimizer = talweg.addons.optimizers.Lookahead(keras.optimizers.SGD(0.5), 2)
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> optimizer.apply([keras.ops.array([1.0])], [weight])
        >>> round(float(weight.numpy()[0]), 3)
        0.5
    """

    _name_in_checkpoints = "talweg>Lookahead"
    _slot_name = "slow"
    _growth_class = LookaheadGrowth

    def _own_slots(self) -> list[Variable]:
        return list(self._stage.slow.values())
