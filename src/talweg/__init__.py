"""The optimizer toolkit for Keras 3, on TensorFlow, JAX and PyTorch."""

from talweg import startup

__version__ = "0.1.0"
__all__ = [
    "Rows",
    "SlowPathWarning",
    "TalwegWarning",
    "addons",
    "callbacks",
    "checkpoints",
    "config",
    "find_learning_rate",
    "layers",
    "losses",
    "metrics",
    "nan",
    "optimizers",
    "refresh_batch_norm",
    "schedules",
    "transforms",
]

if not startup.is_the_command():
    startup.choose_installed_backend()

    # Importing these registers their classes, so that Keras can load them.
    from talweg import (
        addons,
        callbacks,
        checkpoints,
        config,
        layers,
        losses,
        metrics,
        nan,
        optimizers,
        schedules,
        transforms,
    )
    from talweg.batch_norm import refresh_batch_norm
    from talweg.engine.notices import SlowPathWarning, TalwegWarning
    from talweg.engine.rows import Rows
    from talweg.range_test import find_learning_rate
