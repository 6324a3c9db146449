"""The optimizer toolkit for Keras 3, on TensorFlow, JAX and PyTorch."""

from talweg import startup
from talweg.startup import VERSION

__version__ = VERSION
__all__ = [
    "Rows",
    "SlowPathWarning",
    "TalwegWarning",
    "addons",
    "callbacks",
    "checkpoints",
    "config",
    "find_learning_rate",
    "groups",
    "initializers",
    "keys",
    "layers",
    "losses",
    "metrics",
    "nan",
    "optimizers",
    "refresh_batch_norm",
    "schedules",
    "transforms",
]

if not startup.is_python_m_talweg():
    startup.choose_installed_backend()

    # Importing these registers their classes, so that Keras can load them.
    from talweg import (
        addons,
        callbacks,
        checkpoints,
        config,
        groups,
        initializers,
        layers,
        losses,
        metrics,
        nan,
        optimizers,
        schedules,
        transforms,
    )
    from talweg._core.notices import SlowPathWarning, TalwegWarning
    from talweg.batch_norm import refresh_batch_norm
    from talweg.engine.gradients import Rows
    from talweg.keyed.encoding import keys
    from talweg.range_test import find_learning_rate
