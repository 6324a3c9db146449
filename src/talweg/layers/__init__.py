"""Keras layers."""

from talweg.layers.nan import NanLinearCombination, ReduceNanMean, ReduceNanSum
from talweg.layers.sparse_embedding import SparseEmbedding

__all__ = ["NanLinearCombination", "ReduceNanMean", "ReduceNanSum", "SparseEmbedding"]
