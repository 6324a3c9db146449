"""Telling a user's subclass from talweg's own classes."""

from functools import cache
from typing import cast

from talweg.backend.protocol import Function


def per_class(function: Function) -> Function:
    """`functools.cache`, whose own type takes no class as an argument."""
    return cast(Function, cache(function))


@per_class
def overrides(cls: type, *hooks: str) -> bool:
    """Whether a class from outside talweg has the last word on any of these."""
    owners = [next((base for base in cls.__mro__ if hook in vars(base)), None) for hook in hooks]
    return any(owner and not owner.__module__.startswith("talweg.") for owner in owners)


@per_class
def has_users_code(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return not packages <= {"talweg", "keras", "tensorflow", "abc", "builtins"}
