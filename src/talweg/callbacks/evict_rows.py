"""Keeping room in keyed tables during `fit`."""

from collections.abc import Sequence
from typing import Any

import keras

from talweg._core import checks
from talweg._core.building import build_optimizer
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.kernels.places import STEPS
from talweg.keyed.eviction import Eviction
from talweg.layers.keyed_embedding import KeyedEmbedding

_LOGGED = ("size", "admitted", "refused", "evicted")


class EvictRows(keras.callbacks.Callback):
    """Keeps room free in each `talweg.layers.KeyedEmbedding` that trains, and logs its usage.

    It evicts before the first batch of each epoch, and again after every so many batches. So the
    model that `fit` leaves has the keys that it has just learnt. For a layer named "items", an
    epoch's logs get `items_size`, and the totals `items_admitted`, `items_refused` and
    `items_evicted`.

    Args:
        every: The number of batches between two evictions. Each reads the keys of the whole table.
        idle_steps: Evict the keys that were not seen in so many steps.
        min_count: Evict the keys that were seen fewer times than this.
        keep_free: Then evict more, until this share of the capacity is free. It should hold the
            new keys of `every` batches.
        order: Which go first for `keep_free`: those "idle" longest, or of the lowest "count".
        layers: The layers to evict from, or their names. By default, all.

    Example:
        >>> items = talweg.layers.KeyedEmbedding(16, 1, name="items")
        >>> model = keras.Sequential([keras.Input((2,), dtype="int32"), items])
        >>> model.compile(talweg.optimizers.LazyAdam(), "mse")
        >>> evict = talweg.callbacks.EvictRows(every=1, keep_free=0.5)
        >>> x, y = talweg.keys(range(40)), np.ones(40)
        >>> history = model.fit(x, y, batch_size=4, callbacks=[evict], verbose=0).history
        >>> history["items_size"], history["items_admitted"]
        ([12.0], [40.0])
    """

    at_each_validation = True

    def __init__(
        self,
        every: int = 1000,
        idle_steps: int | None = None,
        min_count: int | None = None,
        keep_free: float | None = 0.2,
        order: str = "idle",
        layers: Sequence[Any] | None = None,
    ) -> None:
        super().__init__()
        self.every = checks.integer("every", every, 1)
        self._eviction = Eviction.checked(idle_steps, min_count, keep_free, order)
        if layers is not None and (not isinstance(layers, list | tuple) or not layers):
            checks.reject("layers", layers, "a list of layers or of their names, or None")
        self._wanted = layers

    def _layers(self, model: Any) -> list[KeyedEmbedding]:
        layers = [x for x in keras_private.all_layers(model) if isinstance(x, KeyedEmbedding)]
        names = [layer.name for layer in layers]
        if not layers:
            raise ValueError(f"EvictRows finds no `KeyedEmbedding` in the model {model.name!r}.")
        for each in self._wanted or ():
            if each not in (*names, *layers):
                checks.reject("layers", each, f"among the model's keyed tables, {names}")
        wanted = self._wanted or layers
        return [x for x in layers if x.built and (x in wanted or x.name in wanted)]

    def on_train_begin(self, logs: Any = None) -> None:
        self._stride = self.model.steps_per_execution

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        # By the batch's number alone, so that a resumed run evicts where an unbroken one does.
        if batch % self.every >= self._stride or not (model := self.model).built:
            return
        for layer in self._layers(model):
            if layer.trainable and layer._directory.read_tallies()[STEPS]:
                build_optimizer(model)  # on TensorFlow, its loaded state may be waiting for that
                layer._evict(list(optimizers_of(model).values()), self._eviction)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        layers = self._layers(self.model)
        names = [layer.name for layer in layers]
        for layer in layers:
            name, usage = layer.name if names.count(layer.name) == 1 else layer.path, layer.usage()
            logs.update({f"{name}_{count}": float(getattr(usage, count)) for count in _LOGGED})
