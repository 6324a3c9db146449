"""The order of layers from the input to the output, where no graph gives it."""

from typing import Any

import keras

from talweg._core.keras_hooks.call_order import first_calls
from talweg._core.layers import children_of, in_order
from talweg._core.notices import Notices


def as_called(model: Any, blocks: list[set[int]], are_in_order: bool) -> dict[int, list[Any]]:
    """By `id`, the children of each subclassed layer around the blocks, in the order of the calls.

    Args:
        blocks: The `id`s of the weights of each.
        are_in_order: Whether the order of the blocks among themselves is known.
    """
    in_blocks = set[int]().union(*blocks)
    ranks: dict[int, int] = {}
    arranged = {}
    for layer in in_order(model):
        children, weights = children_of(layer), set(map(id, layer.weights))
        is_settled = any(weights <= each for each in ([in_blocks] if are_in_order else blocks))
        if len(children) < 2 or _lists_in_order(layer) or is_settled or not weights & in_blocks:
            continue
        if all(_rank(child, ranks) is None for child in children):  # else an outer trace saw them
            ranks |= first_calls(layer)
        called = {id(c): rank for c in children if (rank := _rank(c, ranks)) is not None}
        if unseen := [child.name for child in children if id(child) not in called]:
            Notices().warn(
                f"`layer_decay` cannot tell when {layer.name!r} calls {unseen}, and goes by the "
                "order in which it assigns them. Check the scales with `groups.summary`. If they "
                "are wrong, assign the layers from the input to the output."
            )
        moved = iter(sorted((c for c in children if id(c) in called), key=lambda c: called[id(c)]))
        arranged[id(layer)] = [next(moved) if id(c) in called else c for c in children]
    return arranged


def _lists_in_order(layer: Any) -> bool:
    is_of_keras = type(layer).__module__.startswith("keras.")
    return is_of_keras or isinstance(layer, keras.Function | keras.Sequential)


def _rank(layer: Any, ranks: dict[int, int]) -> int | None:
    """A layer may be used through another method than `call`, which calls those within it."""
    return min((ranks[id(each)] for each in in_order(layer) if id(each) in ranks), default=None)
