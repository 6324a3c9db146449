"""A crash-safe folder of ranked files. It knows nothing of Keras, and imports none."""
