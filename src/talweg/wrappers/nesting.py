"""Looking into an optimizer for those that it holds."""

from collections.abc import Iterator
from typing import Any, TypeVar

from talweg.engine.facade.partitioned import PartitionedOptimizer

Found = TypeVar("Found")


def unwrapped(optimizer: Any) -> Iterator[Any]:
    """An optimizer and those beneath it, outermost first, through Keras's loss scaler too."""
    while optimizer is not None:
        yield optimizer
        optimizer = getattr(optimizer, "inner_optimizer", None)


def parts_of(optimizer: Any) -> list[Any]:
    """The optimizers among which it divides its variables, if it does."""
    if isinstance(optimizer, PartitionedOptimizer):
        return [part.optimizer for part in optimizer._held.active]
    parts = list(getattr(optimizer, "optimizers", ()))  # Keras's `MultiOptimizer`
    return [part for part in parts if part.built or not optimizer.built]


def innermost(optimizer: Any) -> list[Any]:
    """Those that update weights themselves: the last of `unwrapped`, or those within its parts."""
    *_, last = unwrapped(optimizer)
    return [each for part in parts_of(last) for each in innermost(part)] or [last]


def find_all(optimizer: Any, cls: type[Found]) -> list[Found]:
    """The outermost instance among its wrappers, or else those of each of its parts."""
    layers = list(unwrapped(optimizer))
    if found := [layer for layer in layers if isinstance(layer, cls)]:
        return found[:1]
    return [each for layer in layers[-1:] for p in parts_of(layer) for each in find_all(p, cls)]


def find(optimizer: Any, cls: type[Found]) -> Found | None:
    return next(iter(find_all(optimizer, cls)), None)
