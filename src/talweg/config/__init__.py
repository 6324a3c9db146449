"""Optimizers from config files: talweg's own, the Model Garden's and Object Detection's."""

from talweg.config.catalogue import register_optimizer, register_schedule
from talweg.config.errors import ConfigError
from talweg.config.factory import OptimizerFactory, build_detection_optimizer, load
from talweg.config.schema import json_schema

__all__ = [
    "ConfigError",
    "OptimizerFactory",
    "build_detection_optimizer",
    "json_schema",
    "load",
    "register_optimizer",
    "register_schedule",
]
