"""Samples in a sparse or ragged tensor of any library, from which batches can be taken."""

from typing import Any

import keras
import numpy as np

Chosen = slice | np.ndarray


def irregular_samples(x: Any) -> "SparseSamples | RaggedSamples | None":
    if hasattr(x, "tocoo"):  # SciPy's
        entries = x.tocoo()
        return SparseSamples(np.stack([entries.row, entries.col], 1), entries.data, x.shape)
    if hasattr(x, "dense_shape"):  # TensorFlow's
        return SparseSamples(np.asarray(x.indices), np.asarray(x.values), tuple(x.shape))
    if hasattr(x, "nse"):  # JAX's, which are padded with indices that are out of bounds
        x = x.to_bcoo() if hasattr(x, "to_bcoo") else x
        indices, values = np.asarray(x.indices), np.asarray(x.data)
        is_real = (indices < x.shape).all(axis=1)
        return SparseSamples(indices[is_real], values[is_real], x.shape)
    return RaggedSamples(x) if hasattr(x, "ragged_rank") else None


def _numbers(chosen: Chosen, count: int) -> np.ndarray:
    return np.arange(*chosen.indices(count)) if isinstance(chosen, slice) else chosen


class SparseSamples:
    """A batch is the back end's own kind of sparse tensor. On torch it is dense, as in Keras."""

    def __init__(self, indices: np.ndarray, values: np.ndarray, shape: tuple[int, ...]) -> None:
        if values.dtype.kind == "f":
            values = values.astype(keras.config.floatx(), copy=False)
        order = np.argsort(indices[:, 0], kind="stable")
        self._indices, self._values, self.shape = indices[order], values[order], shape
        self._starts = np.searchsorted(self._indices[:, 0], np.arange(shape[0] + 1))

    def __getitem__(self, chosen: Chosen) -> Any:
        rows = _numbers(chosen, self.shape[0])
        counts = self._starts[rows + 1] - self._starts[rows]
        shifts = self._starts[rows] - (counts.cumsum() - counts)
        taken = np.arange(counts.sum()) + shifts.repeat(counts)
        indices, values = self._indices[taken], self._values[taken]
        indices[:, 0] = np.arange(len(rows)).repeat(counts)
        shape = (len(rows), *self.shape[1:])
        if keras.backend.backend() == "tensorflow":
            import tensorflow as tf

            return tf.SparseTensor(indices.astype("int64"), values, shape)
        if keras.backend.backend() == "jax":
            from jax.experimental import sparse

            return sparse.BCOO((values, indices), shape=shape)
        dense = np.zeros(shape, values.dtype)
        np.add.at(dense, tuple(indices.T), values)
        return dense


class RaggedSamples:
    """Only TensorFlow takes a ragged batch. Elsewhere it is padded, as in Keras."""

    def __init__(self, tensor: Any) -> None:
        import tensorflow as tf

        is_float = tensor.dtype.is_floating
        self._tensor = tf.cast(tensor, keras.config.floatx()) if is_float else tensor
        self.shape = (int(tensor.nrows()),)

    def __getitem__(self, chosen: Chosen) -> Any:
        import tensorflow as tf

        batch = tf.gather(self._tensor, _numbers(chosen, self.shape[0]))
        return batch if keras.backend.backend() == "tensorflow" else batch.to_tensor().numpy()
