"""A crash-safe folder of ranked files, and their formats. Nothing here imports Keras."""
