"""An embedding layer whose training cost follows the batch."""

from typing import Any

import keras

from talweg._core.serialization import register
from talweg.backend import Tensor, Variable, native

_LARGEST_EXACT_ID = {"bfloat16": 2**8, "float16": 2**11, "float32": 2**24}


@register
class SparseEmbedding(keras.layers.Embedding):
    """A drop-in for `keras.layers.Embedding` whose gradient stays sparse in more places.

    The stock layer has the fast path too, except under `torch.compile`, DDP and gradient hooks.
    This one has its arguments, masking, numbers and weight files, and trains with any optimizer.
    With LoRA or quantization it behaves exactly as the stock layer. Unlike that, it refuses ids in
    a float dtype that is too coarse to tell its rows apart.

    Example:
        >>> layer = talweg.layers.SparseEmbedding(1000, 8)
        >>> tuple(layer(np.array([[3, 1, 4]])).shape)
        (1, 3, 8)
    """

    def add_weight(self, *arguments: Any, **keywords: Any) -> Variable:
        if keywords.get("name") == "embeddings":
            keywords["autocast"] = False  # or mixed precision could cast it whole for each lookup
        return super().add_weight(*arguments, **keywords)

    def call(self, inputs: Tensor) -> Tensor:
        self._check_ids_are_exact(inputs)
        if self.lora_enabled:
            return super().call(inputs)
        dtype = keras.backend.standardize_dtype(inputs.dtype)
        if dtype in ("uint32", "uint64") and keras.backend.backend() != "jax":
            inputs = keras.ops.cast(inputs, "int64")  # in int32, a huge id would be another row's
        elif dtype not in ("int32", "int64"):
            inputs = keras.ops.cast(inputs, "int32")
        return keras.ops.cast(native.lookup(self.embeddings, inputs), self.compute_dtype)

    def quantized_call(self, inputs: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        self._check_ids_are_exact(inputs)
        return super().quantized_call(inputs, *arguments, **keywords)

    def _check_ids_are_exact(self, ids: Tensor) -> None:
        dtype = keras.backend.standardize_dtype(ids.dtype)
        largest = _LARGEST_EXACT_ID.get(dtype)
        if largest is not None and self.input_dim - 1 > largest:
            raise ValueError(
                f"The ids for {self.name!r} must be integers: it has {self.input_dim:,} rows, and "
                f"{dtype} rounds ids above {largest:,} to those of other rows. Begin the model "
                f'with `keras.Input(shape, dtype="int32")`. Received: dtype={dtype}'
            )

    def quantize(self, mode: str | None = None, type_check: bool = True, config: Any = None) -> Any:
        # Keras refuses subclasses, as they may store their weights differently. This one does not.
        return super().quantize(mode, type_check and type(self) is not SparseEmbedding, config)


# Keras files a layer's weights under its class's `__name__`. Sharing the stock layer's makes
# weight files interchangeable; saved models still find this class by its registered name.
SparseEmbedding.__name__ = "Embedding"
