"""An embedding table whose rows are handed out to keys as they come."""

from typing import Any

import keras
import numpy as np
from keras import ops

from talweg._core import checks, memory
from talweg._core.interrupts import uninterrupted
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.callers import caller, is_exporting_to_openvino
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg._core.memory import Array
from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native, processes
from talweg.kernels import places
from talweg.keyed import blanks, encoding
from talweg.keyed.directory import Directory, Usage, is_no_padding
from talweg.keyed.eviction import Eviction

_LARGEST = 2**30


@register
class KeyedEmbedding(keras.layers.Layer):
    """An embedding table for raw ids, in which each admitted key has a row of its own.

    It needs no vocabulary. A key is admitted within the training step, and keeps its row until it
    is evicted. Keys without a row share one fall-back row. Evaluation and prediction change
    nothing, and neither does a frozen layer. All its state is in its weights.

    It takes the result of `talweg.keys`, of shape `(..., 2)`, and gives `(..., output_dim)`.

    Args:
        capacity: How many keys can have a row. Keep a fifth of it free, or some keys find no room.
        output_dim: The length of each row.
        admit_after: How often a key must be seen in training before it gets a row. Until then it is
            counted in a free place, from which newer keys may push it, to be counted anew.
        padding_key: A raw id, such as 0 or "", that is masked, and never admitted.
        plain_ids: Whether the layer takes int32 ids of any shape, in place of `talweg.keys`.
        embeddings_initializer: The initializer of the table.
        **kwargs: The arguments of every Keras layer, such as `name` and `dtype`.

    Attributes:
        embeddings: The table. Its rows from `capacity` on are the layer's own.

    Example:
        >>> layer = talweg.layers.KeyedEmbedding(100, 4, admit_after=2)
        >>> layer(talweg.keys(["ant", "bee", "ant"]), training=True).shape[-1]
        4
        >>> rows = keras.ops.convert_to_numpy(layer.rows_of(talweg.keys(["ant", "bee"])))
        >>> (rows >= 0).tolist()
        [True, False]
    """

    def __init__(
        self,
        capacity: int,
        output_dim: int,
        admit_after: int = 1,
        padding_key: int | str | None = None,
        plain_ids: bool = False,
        embeddings_initializer: Any = "uniform",
        **kwargs: Any,
    ) -> None:
        super().__init__(**{**kwargs, "autocast": False})
        if keras_private.may_be_recomputed(self):
            raise ValueError(
                f"{self.name!r} is created in a `RematScope`, which would count its keys twice. "
                "Put only the layers after it in that scope."
            )
        self.capacity = checks.integer("capacity", capacity, 1)
        self.output_dim = checks.integer("output_dim", output_dim, 1)
        self.admit_after = checks.integer("admit_after", admit_after, 1)
        for name in ("capacity", "admit_after"):
            if getattr(self, name) > _LARGEST:
                checks.reject(name, getattr(self, name), f"at most {_LARGEST:,}")
        self.plain_ids = checks.flag("plain_ids", plain_ids)
        self.padding_key = _checked_padding(padding_key, self.plain_ids)
        self._padding = None if padding_key is None else encoding.keys(padding_key)
        self.embeddings_initializer = keras.initializers.get(embeddings_initializer)
        # TensorFlow keeps int32 variables on the host, where a GPU's XLA cannot reach them.
        # Under `torch.compile`, Keras's step can hand the optimizer `places` as a trained weight.
        self.supports_jit = keras.backend.backend() not in ("tensorflow", "torch")

    def build(self, input_shape: Any = None) -> None:
        if self.built:
            return
        self.embeddings = self.add_weight(
            name="embeddings",
            shape=(self.capacity + places.PADDING_ROW + 1 + blanks.BLANK_ROWS, self.output_dim),
            initializer=self.embeddings_initializer,
            autocast=False,
        )
        self._directory = Directory(self.name, self.capacity, self._add_integers)
        if self.trainable:  # on JAX, an error within the first step would lose all weights
            self._refuse_shards()

    def _refuse_shards(self) -> None:
        if (distribution := keras.distribution.distribution()) is None or processes.place()[1] == 1:
            return
        if any(axes := getattr(distribution.get_variable_layout(self.embeddings), "axes", ())):
            raise NotImplementedError(
                f"{self.name!r} cannot train while its table is sharded over several processes. "
                "Leave it out of the layout map, or create it with `trainable=False`. "
                f"Received: the layout {axes}"
            )

    def _add_integers(self, name: str, shape: tuple[int, int]) -> Variable:
        return self.add_weight(
            name=name, shape=shape, initializer="zeros", dtype="int32", trainable=False
        )

    def __call__(self, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().__call__(self._narrowed(inputs), *arguments, **keywords)

    def _narrowed(self, inputs: Any) -> Any:
        """Keras would cut NumPy's wide integers short without a word."""
        if not isinstance(inputs, np.ndarray | list | tuple):
            return inputs
        if (array := np.asarray(inputs)).dtype.kind not in "iu":
            return array
        if len(wide := array[array != array.astype("int32")]):
            raise ValueError(
                f"{self.name!r} takes int32. Pass `talweg.keys(ids)`, without `plain_ids`. "
                f"Received: the id {wide[0]}"
            )
        return array.astype("int32", copy=False)

    def compute_output_spec(self, inputs: Any, training: Any = None) -> Any:
        self._check(inputs, may_be_wide=False)
        return keras.KerasTensor(self.compute_output_shape(inputs.shape), self.compute_dtype)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*(input_shape if self.plain_ids else input_shape[:-1]), self.output_dim)

    def compute_mask(self, inputs: Tensor, mask: Any = None) -> Tensor | None:
        if self._padding is None:
            return None
        if self.plain_ids:
            return ops.not_equal(inputs, self.padding_key)
        return is_no_padding(inputs, self._padding)

    def call(self, inputs: Tensor, training: bool | None = None) -> Tensor:
        keys, shape = self._flat_keys(inputs)
        may_admit = self.trainable and (native.may_train() if training is None else training)
        rows = self._admitted(keys, training) if may_admit and keys.shape[0] != 0 else None
        if rows is None:
            self._refuse_openvino()
            is_key = None if self._padding is None else is_no_padding(keys, self._padding)
            rows = self._directory.or_shared(self._directory.rows_of(keys), is_key)
        vectors = native.lookup(self.embeddings, native.reshape(rows, shape))
        return ops.cast(vectors, self.compute_dtype)

    def _refuse_openvino(self) -> None:
        if keras.backend.backend() == "openvino" or is_exporting_to_openvino():
            raise NotImplementedError(
                f"{self.name!r} cannot run on OpenVINO, which divides integers in float32, and so "
                "would not find a key's row. Export another format, or look the vectors up in "
                "`keys_and_vectors()` and feed them to the rest of the model."
            )

    @native.as_update
    def _admitted(self, keys: Tensor, training: bool | None) -> Tensor | None:
        """Keras passes no `training` to `compute_loss`, nor to a `call` without that argument."""
        model = caller(keras.Model, "train_step")
        if training is None and model is None:
            return None
        if (count := native.separate_replicas()) > 1:
            raise NotImplementedError(
                f"{self.name!r} cannot train on {count} replicas that each see their own batch, as "
                "they would give one row to different keys. Train it in one process, or under "
                "JAX's `DataParallel`; or freeze it."
            )
        self._refuse_shards()
        blanks.keep_state_true(getattr(model, "optimizer", None), self.embeddings, self._directory)
        return self._directory.admit(keys, self.admit_after, self._padding)

    def _check(self, inputs: Tensor, may_be_wide: bool) -> None:
        dtype, shape = keras.backend.standardize_dtype(inputs.dtype), tuple(inputs.shape)
        others = ("int8", "int16", "uint8", "int64" if may_be_wide else None)
        if dtype != "int32" and not (self.plain_ids and dtype in others):
            raise ValueError(
                f"{self.name!r} takes int32, as Keras rounds floats and may cut wider integers "
                "short. Pass `talweg.keys(ids)`, and begin the model with "
                f'`keras.Input(shape, dtype="int32")`. Received: dtype={dtype}'
            )
        if not self.plain_ids and shape[-1:] != (2,):
            raise ValueError(
                f"{self.name!r} takes `talweg.keys(ids)`, whose last axis is 2. For int32 ids as "
                f"they are, create it with `plain_ids=True`. Received: shape={shape}"
            )

    def _flat_keys(self, inputs: Tensor) -> tuple[Tensor, Any]:
        """Of shape `(n, 2)`, and the shape of the ids."""
        self._check(inputs, may_be_wide=True)  # TensorFlow's `fit` leaves int64 as it is
        if not self.plain_ids:
            return native.reshape(inputs, (-1, 2)), ops.shape(inputs)[:-1]
        ids = native.reshape(inputs, (-1,))
        is_wide = keras.backend.standardize_dtype(ids.dtype) == "int64"
        upper = ops.cast(ids // 2**32, "int32") if is_wide else -ops.cast(ids < 0, "int32")
        return ops.stack([ops.cast(ids, "int32"), upper], axis=1), ops.shape(inputs)

    def rows_of(self, keys: Any) -> Tensor:
        """Look up each key's row of `embeddings`, or -1 if it has none. It changes nothing.

        Args:
            keys: What the layer takes.
        """
        self._refuse_openvino()
        flat, shape = self._flat_keys(ops.convert_to_tensor(self._narrowed(keys)))
        return native.reshape(self._built_directory().rows_of(flat), shape)

    def usage(self) -> Usage:
        """Count the table's keys. The result has `capacity`, `size` and the totals so far:
        `admitted`, `refused` (lookups in training that found no room), `evicted` and `steps`."""
        return self._built_directory().usage()

    def keys_and_vectors(self) -> tuple[Array, Array]:
        """List the admitted keys and their vectors, as for a nearest-neighbour index.

        Returns:
            Two NumPy arrays. The keys are int64: an integer id itself, or the hash of a string.
            `talweg.keys` turns them into the layer's input again.
        """
        directory = self._built_directory()
        rows, _, _ = directory.residents()
        words = np.ascontiguousarray(directory.on_host()[rows, : places.HIGH + 1])
        return words.view("<i8").reshape(-1), memory.rows_on_host(self.embeddings, rows)

    def evict(
        self,
        optimizer: Any,
        idle_steps: int | None = None,
        min_count: int | None = None,
        keep_free: float | None = None,
        order: str = "idle",
    ) -> int:
        """Free rows, between two steps. In `fit`, use `talweg.callbacks.EvictRows`.

        A freed row gets new initial values, and the optimizer's state of a row that was never used.

        Args:
            optimizer: The one that trains the table, with all its wrappers; or a list of several.
                None says that none does.
            idle_steps: Evict the keys that were not seen in so many steps. Each call of the layer
                in training is a step.
            min_count: Evict the keys that were seen fewer times than this.
            keep_free: Then evict more, until this share of the capacity is free.
            order: Which go first for `keep_free`: those "idle" longest, or of the lowest "count".

        Returns:
            How many keys were evicted.
        """
        listed = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        listed = [each for each in listed if each is not None]
        for each in listed:
            if not isinstance(each, keras.Optimizer):
                checks.reject("optimizer", each, "an optimizer, a list of them, or None")
            if not self._is_trained_by(each):
                raise ValueError(
                    f"The optimizer is not built with {self.embeddings.path!r}. Pass the one that "
                    f"trains it, after `optimizer.build(variables)`, or None. Received: {each!r}"
                )
        return self._evict(listed, Eviction.checked(idle_steps, min_count, keep_free, order))

    def _is_trained_by(self, optimizer: Any) -> bool:
        self._built_directory()
        return any(v is self.embeddings for v in keras_private.built_variables(optimizer))

    def _evict(self, optimizers: list[Any], eviction: Eviction) -> int:
        directory, table = self._built_directory(), self.embeddings
        state = [v for each in optimizers for v, _ in blanks.row_state(each, table)]
        for each in optimizers:
            blanks.keep_state_true(each, table, directory)
        if len(rows := eviction.rows_in(directory)):
            with uninterrupted():
                blanks.reset_rows(table, state, rows, directory.read_tallies()[places.EVICTED])
                directory.free(rows)
        return len(rows)

    def _built_directory(self) -> Directory:
        if not self.built:
            raise ValueError(f"{self.name!r} has no table yet. Call it first, or `build()` it.")
        if not all(map(keras_private.holds_value, self.weights)) and not native.is_tracing():
            raise RuntimeError(
                f"JAX's `fit` has taken the weights of {self.name!r}. In a callback, read "
                "`self.model` first, which brings them back."
            )
        return self._directory

    def load_own_variables(self, store: Any) -> None:
        super().load_own_variables(store)
        if self.built:
            self._directory.note_refusals()

    def get_config(self) -> dict[str, Any]:
        names = "capacity", "output_dim", "admit_after", "padding_key", "plain_ids"
        config = {name: getattr(self, name) for name in names}
        config["embeddings_initializer"] = keras.initializers.serialize(self.embeddings_initializer)
        return {**super().get_config(), **config}


def _checked_padding(key: Any, is_plain: bool) -> int | str | None:
    key = key.item() if isinstance(key, np.generic) else key
    if is_plain and key is not None and not (type(key) is int and -(2**31) <= key < 2**31):
        checks.reject("padding_key", key, "an int32 or None with `plain_ids`")
    if key is not None and type(key) not in (int, str):
        checks.reject("padding_key", key, "an integer, a string or None")
    return key  # type: ignore[no-any-return]


def keyed_layers(model: Any) -> list[KeyedEmbedding]:
    return [x for x in keras_private.all_layers(model) if isinstance(x, KeyedEmbedding) and x.built]


def keep_optimizers_true(model: Any) -> None:
    """Before weights are loaded into a model that may not have trained in this process."""
    for layer in keyed_layers(model):
        for optimizer in optimizers_of(model).values():
            blanks.keep_state_true(optimizer, layer.embeddings, layer._directory)
