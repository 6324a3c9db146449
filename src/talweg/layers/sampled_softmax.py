"""An output layer whose training cost follows the batch, not the number of classes."""

from collections.abc import Callable
from typing import Any, Self

import keras
from keras import ops

from talweg._core import checks
from talweg._core.serialization import register
from talweg.backend import Tensor, native
from talweg.layers.sampling import TICKETS, checked_frequencies, last_tickets

_SCORES_AT_ONCE = 2**22
_BLOCK = 32
_FEWEST_ROWS_AT_ONCE = 256
_UNKNOWN_QUERY_COUNT = 4096
_IMPOSSIBLE = -1e30  # finite, so that no gradient is NaN


@register
class SampledSoftmax(keras.layers.Layer):
    """The cross-entropy of a softmax over the rows of a table, estimated from a sample of them.

    Call it as `layer(queries, labels)`. A query's score for an id is its dot product with that row.
    The result has each label's loss, and the shape of `labels`.

    In training, each label competes with `num_sampled` ids, which are drawn once for the batch,
    with replacement. Each score is corrected by the log of how often its id is expected in that
    sample, and a drawn id that equals the label is left out. Only those rows get a gradient, so a
    lazy optimizer keeps its fast path. Outside training, the loss is exact, and reads the whole
    table in pieces.

    The loss is 0 where the queries are masked, and their mask is passed on. It is also 0 for a
    negative label. If the table has `mask_zero`, it is 0 for the label 0 too, and that id is never
    drawn, scored or ranked.

    The paper is Jean et al., "On Using Very Large Target Vocabulary for Neural Machine
    Translation" (2015).

    Args:
        embedding: The `keras.layers.Embedding` whose table is shared.
        num_sampled: How many ids are drawn for each batch.
        frequencies: For each row, a number in proportion to its chance of being drawn, such as its
            count in the data. None draws all alike.
        seed: The seed of the draws.
        **kwargs: The arguments of every Keras layer. It computes in `floatx` unless it is given a
            `dtype`, also under mixed precision.

    Example:
        >>> items = keras.layers.Embedding(3, 1, weights=np.array([[0.0], [1.0], [2.0]]))
        >>> softmax = talweg.layers.SampledSoftmax(items, num_sampled=2)
        >>> losses = softmax(np.ones((2, 1)), np.array([0, 2]))
        >>> print(keras.ops.convert_to_numpy(losses).round(2))
        [2.41 0.41]
        >>> scores, ids = softmax.top_k(np.ones((1, 1)), k=2)
        >>> keras.ops.convert_to_numpy(ids).tolist()
        [[2, 1]]
    """

    def __init__(
        self,
        embedding: keras.layers.Embedding,
        num_sampled: int,
        frequencies: Any = None,
        seed: int | None = None,
        **kwargs: Any,
    ) -> None:
        # Without `autocast`, mixed precision would cast the whole table for each lookup.
        super().__init__(**{"dtype": keras.config.floatx(), **kwargs, "autocast": False})
        if not isinstance(embedding, keras.layers.Embedding):
            checks.reject("embedding", embedding, "a `keras.layers.Embedding`")
        self.embedding, self.seed, self.supports_masking = embedding, seed, True
        self.num_sampled = checks.integer("num_sampled", num_sampled, minimum=1)
        self._rows, self._first_id = embedding.input_dim, int(embedding.mask_zero)
        self._seeds = keras.random.SeedGenerator(seed)
        self.frequencies = None
        if frequencies is not None:
            self.frequencies = checked_frequencies(frequencies, self._rows, self._first_id)

    def build(self, queries_shape: tuple[int, ...], labels_shape: tuple[int, ...]) -> None:
        self._check_width(queries_shape)
        *leading, _ = queries_shape
        if len(leading) != len(labels_shape):
            raise ValueError(
                f"{self.name!r} needs one label for each query. Received: queries of shape "
                f"{tuple(queries_shape)}, labels of shape {tuple(labels_shape)}"
            )
        if not self.embedding.built:
            with keras.name_scope(self.embedding.name, caller=self.embedding):
                self.embedding.build((None,))
        if self.frequencies is not None:
            tickets = last_tickets(self.frequencies, self._first_id)
            self._tickets = self.add_weight(
                name="tickets",
                shape=tickets.shape,
                initializer=lambda shape, dtype: ops.convert_to_tensor(tickets),
                dtype="int32",
                trainable=False,
            )

    def _check_width(self, queries_shape: tuple[int, ...]) -> None:
        if tuple(queries_shape[-1:]) != (self.embedding.output_dim,):
            raise ValueError(
                f"The queries of {self.name!r} must be as wide as the table's rows, "
                f"{self.embedding.output_dim}. Received: shape={tuple(queries_shape)}"
            )

    def compute_output_shape(self, queries_shape: Any, labels_shape: Any) -> Any:
        return labels_shape

    def call(
        self, queries: Tensor, labels: Tensor, queries_mask: Tensor = None, training: bool = False
    ) -> Tensor:
        if "int" not in (dtype := keras.backend.standardize_dtype(labels.dtype)):
            raise ValueError(
                f"The labels of {self.name!r} must be integers, as from "
                f'`keras.Input(shape, dtype="int32")`. Received: dtype={dtype}'
            )
        counts = ops.greater_equal(labels, self._first_id)
        if queries_mask is not None:
            counts = ops.logical_and(counts, queries_mask)
        ids = ops.reshape(ops.where(counts, labels, self._first_id), (-1,))
        flat = self._flattened(queries)
        of_labels = ops.sum(flat * self._rows_of(ids), axis=1)
        if training:
            losses = self._sampled_losses(flat, ids, of_labels)
        else:
            losses = self._log_total(flat) - of_labels
        return ops.where(counts, ops.reshape(losses, ops.shape(labels)), 0.0)

    def _flattened(self, queries: Tensor) -> Tensor:
        return ops.reshape(ops.cast(queries, self.compute_dtype), (-1, self.embedding.output_dim))

    def _rows_of(self, ids: Tensor) -> Tensor:
        if mode := self.embedding.quantization_mode:
            raise ValueError(
                f"{self.name!r} reads the table itself, so that cannot be quantized. "
                f"Received: quantization_mode={mode!r}"
            )
        table = self.embedding.embeddings  # with LoRA, a product
        is_plain = isinstance(table, keras.Variable)
        rows = native.lookup(table, ids) if is_plain else ops.take(table, ids, axis=0)
        return ops.cast(rows, self.compute_dtype)

    def _draw(self) -> Tensor:
        shape = (self.num_sampled,)
        if self.frequencies is None:
            return keras.random.randint(shape, self._first_id, self._rows, seed=self._seeds)
        tickets = keras.random.randint(shape, 0, TICKETS, seed=self._seeds)
        return ops.searchsorted(ops.convert_to_tensor(self._tickets), tickets, side="right")

    def _log_chances(self, ids: Tensor) -> Tensor:
        """But for a constant, which cancels. A label that is never drawn counts as the rarest."""
        before = ops.where(ids > 0, ops.take(self._tickets, ops.maximum(ids - 1, 0)), 0)
        held = ops.maximum(ops.take(self._tickets, ids) - before, 1)
        return ops.log(ops.cast(held, "float32") * (self._rows / TICKETS))

    def _sampled_losses(self, queries: Tensor, labels: Tensor, of_labels: Tensor) -> Tensor:
        drawn = self._draw()
        of_drawn = ops.matmul(queries, ops.transpose(self._rows_of(drawn)))
        if self.frequencies is not None:
            of_labels = of_labels - ops.cast(self._log_chances(labels), self.compute_dtype)
            of_drawn = of_drawn - ops.cast(self._log_chances(drawn), self.compute_dtype)
        is_label = ops.equal(labels[:, None], ops.cast(drawn, labels.dtype)[None])
        of_others = ops.logsumexp(ops.where(is_label, _IMPOSSIBLE, of_drawn), axis=1)
        return ops.softplus(of_others - of_labels)

    def _over_pieces(self, queries: Tensor, take_in: Callable[..., Any], result: Any) -> Any:
        """Fold `take_in(result, scores, ids)` over pieces of the table, one at a time."""
        rows, query_count = self._rows - self._first_id, queries.shape[0] or _UNKNOWN_QUERY_COUNT
        count = -(-rows // max(_SCORES_AT_ONCE // query_count, _FEWEST_ROWS_AT_ONCE))
        size = rows // count
        size -= size % _BLOCK if size > _BLOCK else 0

        def piece(number: Any, result: Any, length: int = size) -> Any:
            ids = ops.arange(length, dtype="int32") + (self._first_id + number * size)
            return take_in(result, ops.matmul(queries, ops.transpose(self._rows_of(ids))), ids)

        count, rest = divmod(rows, size)
        if count > 1 and native.is_tracing():  # unrolled, all pieces might be held at once
            result = ops.fori_loop(0, count, piece, result)
        else:
            for number in range(count):
                result = piece(number, result)
        return piece(count, result, rest) if rest else result

    def _log_total(self, queries: Tensor) -> Tensor:
        def take_in(total: Tensor, scores: Tensor, ids: Tensor) -> Tensor:
            return ops.logsumexp(ops.stack([total, ops.logsumexp(scores, axis=1)]), axis=0)

        return self._over_pieces(queries, take_in, ops.zeros_like(queries[:, 0]) + _IMPOSSIBLE)

    def top_k(self, queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Rank the whole table for each query, in pieces of about 4 million scores.

        Args:
            queries: Vectors as wide as the table's rows, in an array of any rank.
            k: How many ids to return for each.

        Returns:
            The best scores in falling order, and their ids. Each has the shape of `queries`, with
            `k` for its last axis.
        """
        if checks.integer("k", k, minimum=1) > self._rows - self._first_id:
            checks.reject("k", k, f"at most the number of ids, {self._rows - self._first_id}")
        queries = ops.convert_to_tensor(queries)
        self._check_width(queries.shape)

        def take_in(best: tuple[Tensor, Tensor], scores: Tensor, ids: Tensor) -> Any:
            # Else torch would keep every piece for a backward pass.
            scores, places = _largest(ops.stop_gradient(scores), k)
            found = ops.concatenate([best[1], ops.take(ids, places)], axis=1)
            scores, places = ops.top_k(ops.concatenate([best[0], scores], axis=1), k)
            return scores, ops.take_along_axis(found, places, axis=1)

        flat = self._flattened(queries)
        zeros = ops.tile(ops.zeros_like(flat[:, :1]), (1, k))
        best = self._over_pieces(flat, take_in, (zeros - float("inf"), ops.cast(zeros, "int32")))
        scores, ids = (ops.reshape(x, (*ops.shape(queries)[:-1], k)) for x in best)
        return scores, ids

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "embedding": keras.saving.serialize_keras_object(self.embedding),
            "num_sampled": self.num_sampled,
            "frequencies": None if self.frequencies is None else self.frequencies.tolist(),
            "seed": self.seed,
        }

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        embedding = keras.saving.deserialize_keras_object(config["embedding"])
        return cls(**config | {"embedding": embedding})


def _largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`top_k`. The best lie in the `k` blocks with the largest maxima, which are quick to find."""
    blocks, rest = divmod(scores.shape[1], _BLOCK)
    if rest or blocks < 4 * k:
        return tuple(ops.top_k(scores, min(k, scores.shape[1])))
    _, best_blocks = ops.top_k(ops.max(ops.reshape(scores, (-1, _BLOCK, blocks)), axis=1), k)
    offsets = ops.arange(_BLOCK, dtype="int32") * blocks
    places = ops.reshape(ops.cast(best_blocks, "int32")[:, :, None] + offsets, (-1, k * _BLOCK))
    scores, chosen = ops.top_k(ops.take_along_axis(scores, places, axis=1), k)
    return scores, ops.take_along_axis(places, chosen, axis=1)
