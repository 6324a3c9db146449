"""Optimizers that sit around any Keras optimizer. `talweg.optimizers` exports them."""
