"""Keras layers."""

from talweg.layers.sparse_embedding import SparseEmbedding

__all__ = ["SparseEmbedding"]
