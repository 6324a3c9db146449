"""Keras's stateless scope, seen through its public class."""

from typing import Any

import keras


def current_stateless_scope() -> Any:
    """The innermost open `keras.StatelessScope`, or None."""
    with keras.StatelessScope(initialize_variables=False) as probe:
        return probe.original_scope
