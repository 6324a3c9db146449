"""Second objects for an optimizer, so that the optimizer itself need not be changed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar

Original = TypeVar("Original")


def twin(original: Original, replaced: Mapping[str, Any]) -> Original:
    """It has the very same variables and other attributes, except for those that are replaced."""
    other = object.__new__(type(original))
    vars(other).update(vars(original), **replaced)
    return other


@contextmanager
def acting_twin(original: Original, replaced: Mapping[str, Any]) -> Iterator[Original]:
    """What this twin's methods set, such as a count in Python, is set on the original afterwards.

    Meanwhile the original stays as it is for whoever else reads it, such as a thread that saves it.
    """
    other = twin(original, replaced)
    given = dict(vars(other))
    yield other
    for name, value in vars(other).items():
        if name not in replaced and (name not in given or given[name] is not value):
            vars(original)[name] = value
