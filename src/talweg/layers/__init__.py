"""Keras layers."""

from talweg.layers.keyed_embedding import KeyedEmbedding
from talweg.layers.sampled_softmax import SampledSoftmax
from talweg.layers.sparse_embedding import SparseEmbedding
from talweg.missing.layers import NanLinearCombination, ReduceNanMean, ReduceNanSum

__all__ = [
    "KeyedEmbedding",
    "NanLinearCombination",
    "ReduceNanMean",
    "ReduceNanSum",
    "SampledSoftmax",
    "SparseEmbedding",
]
