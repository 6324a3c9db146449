"""The parts of `talweg.keys` and of `layers.KeyedEmbedding`."""
