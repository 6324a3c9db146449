"""Telling a user's subclass from talweg's own classes."""

from functools import cache
from typing import cast

from talweg.backend.protocol import Function


def per_class(function: Function) -> Function:
    """`functools.cache`, whose own type takes no class as an argument."""
    return cast(Function, cache(function))


def owner_of(cls: type, hook: str) -> type:
    """The class that has the last word on it; `object` if none has it."""
    return next((base for base in cls.__mro__ if hook in vars(base)), object)


@per_class
def overrides(cls: type, *hooks: str) -> bool:
    """Whether a class from outside talweg has the last word on any of these."""
    owners = {owner_of(cls, hook) for hook in hooks} - {object}
    return any(not owner.__module__.startswith("talweg.") for owner in owners)


@per_class
def has_users_code(cls: type) -> bool:
    packages = {base.__module__.partition(".")[0] for base in cls.__mro__}
    return not packages <= {"talweg", "keras", "tensorflow", "abc", "builtins"}
