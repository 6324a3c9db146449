"""The part of a model that one of its several optimizers trains, such as a GAN's generator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.keras_hooks.watching import own_writes
from talweg.backend import native


class TrainedPart:
    """Of a model, for a built optimizer.

    Attributes:
        network: The largest model within that has all the optimizer's weights, and no others that
            are trained; or else the whole model.
        non_trainable_weights: The network's, but for those of layers that others train, and for
            the optimizers' state, which a model on JAX holds as weights.
    """

    def __init__(self, model: Any, optimizer: Any) -> None:
        own = set(map(id, keras_private.built_variables(optimizer)))
        if own.isdisjoint(map(id, model.weights)):
            raise ValueError(
                f"The optimizer {optimizer.name!r} trains no weight of the model {model.name!r}. "
                "If the model was loaded or made anew, pass the optimizer that it has now."
            )
        held = [each for each in (optimizer, *optimizers_of(model).values()) if each.built]
        trained = [v for each in held for v in keras_private.built_variables(each)]
        others = set(map(id, [*trained, *model.trainable_weights])) - own
        networks = (
            layer
            for layer in keras_private.all_layers(model)
            if isinstance(layer, keras.Model) and own <= _ids(layer) and not others & _ids(layer)
        )
        self.network = next(networks, model)
        self._of_others = [
            weight
            for layer in keras_private.all_layers(self.network)
            if others & _ids(layer) and not own & _ids(layer)
            for weight in layer.non_trainable_weights
        ]
        state = [variable for each in held for variable in each.variables]
        left_out = set(map(id, [*state, *self._of_others]))
        weights = self.network.non_trainable_weights
        self.non_trainable_weights = [weight for weight in weights if id(weight) not in left_out]

    @contextmanager
    def sparing_others(self) -> Iterator[None]:
        """A block after which the statistics of the layers that others train are as before."""
        values = [(weight, native.copy(native.read(weight))) for weight in self._of_others]
        try:
            yield
        finally:
            with own_writes():
                for weight, value in values:
                    weight.assign(value)


def _ids(layer: Any) -> set[int]:
    return set(map(id, layer.weights))
