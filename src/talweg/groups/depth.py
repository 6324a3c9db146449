"""Layer-wise decay of the learning rate."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from talweg._core import checks
from talweg._core.layers import (
    check_built,
    children_of,
    in_order,
    is_normalization,
    own_weights,
)
from talweg._core.variables import name_of, path_of
from talweg.backend import Variable
from talweg.engine.groups import Group
from talweg.engine.selection import Selection
from talweg.groups.order import as_called

_NUMBERED = re.compile(r"(layer|block)s?_?\d+$")  # "transformer_layer_3"
_IN_BLOCK = re.compile(r"(.*?block_?\d+[a-z]?)_")  # "conv2_block3_1_bn"


def layer_decay(model: Any, decay: float, blocks: Sequence[Any] | None = None) -> list[Group]:
    """Groups whose learning rate shrinks by `decay` with each block, from the output down.

    The scales are timm's and BEiT's (Bao et al., 2022). With `n` blocks, the head has 1, the last
    block has `decay`, the first has `decay ** n`, and the stem (embeddings, or the first
    convolution) has `decay ** (n + 1)`. A norm that follows a block counts to that block. A
    decoder's blocks lie above its encoder's. In a subclassed model, depth follows the order of the
    calls, which it traces once. It warns where it cannot.

    Args:
        model: A built model, or just its backbone.
        decay: In (0, 1]. Usual values are 0.65 to 0.9.
        blocks: The blocks from the input to the output, each as a layer, a regular expression for
            paths, or a list of these. By default they are found, as they can be in keras-hub's
            backbones and most of `keras.applications`.

    Returns:
        The stem if there is one, each block, and the head if there is one.

    Example:
        >>> layers = [keras.layers.Dense(2) for _ in range(4)]
        >>> model = keras.Sequential([keras.Input((3,)), *layers])
        >>> groups = talweg.groups.layer_decay(model, 0.5, blocks=layers[1:3])
        >>> [(group.name, group.rate_scale) for group in groups]
        [('stem', 0.125), ('block 1', 0.25), ('block 2', 0.5), ('head', 1.0)]
    """
    check_built(model, "layer_decay")
    if not checks.fraction("decay", decay):
        checks.reject("decay", decay, "a number in (0, 1]")
    found = _found_blocks(model) if blocks is None else _given_blocks(model, blocks)
    arranged = as_called(model, [set(map(id, block)) for block in found], blocks is not None)
    layers = list(in_order(model, arranged))
    if arranged and blocks is None:
        places = {id(v): place for place, layer in enumerate(layers) for v in own_weights(layer)}
        # Its last weight places a block, as its first may be shared with an earlier block.
        found.sort(key=lambda block: max(places[id(variable)] for variable in block))
    levels, top = _levels(layers, found), len(found) + 1
    members = defaultdict(list)
    for layer in layers:
        weights = own_weights(layer)
        is_whole = len({levels[id(v)] for v in weights}) == 1 and not children_of(layer)
        if is_whole:  # so that it covers the weights that LoRA adds later
            members[levels[id(weights[0])]].append(layer)
        else:
            for variable in weights:
                members[levels[id(variable)]].append(variable)
    names = ["stem", *(f"block {level}" for level in range(1, top)), "head"]
    return [
        Group._derived(members[level], names[level], rate_scale=decay ** (top - level))
        for level in sorted(members)
    ]


def _levels(layers: list[Any], blocks: list[list[Variable]]) -> dict[int, int]:
    """By each weight's `id`: 0 for the stem, then the blocks, then the head."""
    levels = {id(v): level for level, block in enumerate(blocks, 1) for v in block}
    embedding = (layer for layer in layers if "Embedding" in type(layer).__name__)
    of_embeddings = {id(variable) for layer in embedding for variable in layer.weights}
    reached, follows_block = 0, False
    for layer in layers:
        for variable in own_weights(layer):
            if id(variable) in levels:
                reached, follows_block = max(reached, levels[id(variable)]), True
            elif name_of(variable) == "reverse_embeddings":  # keras-hub's untied output layer
                levels[id(variable)] = len(blocks) + 1
            elif not reached or (id(variable) in of_embeddings and reached < len(blocks)):
                levels[id(variable)] = 0
            elif follows_block and is_normalization(layer):
                levels[id(variable)] = reached
            else:
                levels[id(variable)], follows_block = reached + 1, False
    return levels


def _given_blocks(model: Any, blocks: Any) -> list[list[Variable]]:
    if not isinstance(blocks, list | tuple) or not blocks:
        checks.reject("blocks", blocks, "a list, from the input to the output")
    chosen = [Selection.of("blocks", block).among(model.weights) for block in blocks]
    counts = Counter(id(variable) for block in chosen for variable in block)
    for given, block in zip(blocks, chosen, strict=True):
        if not block:
            checks.reject("blocks", given, f"among the weights of {model.name!r}")
        if shared := [path_of(variable) for variable in block if counts[id(variable)] > 1]:
            checks.reject("blocks", given, f"apart from each other, but two have {shared[0]!r}")
    return chosen


def _found_blocks(model: Any) -> list[list[Variable]]:
    blocks = _named_blocks(model) or _repeated_blocks(model)
    if not blocks:
        names = [layer.name for layer in children_of(model)]
        raise ValueError(
            f"`layer_decay` finds no blocks in {model.name!r}. List them as `blocks=`, from the "
            f"input to the output. Its layers with weights are {names}."
        )
    # A block that a task holds beside its backbone is met twice.
    return list({id(block[0]): block for block in blocks}.values())


def _named_blocks(layer: Any) -> list[list[Variable]]:
    """The innermost that are named as blocks: one layer each, or a run of layers with a prefix."""
    blocks: dict[Any, list[Variable]] = defaultdict(list)
    for child in children_of(layer):
        if inner := _named_blocks(child):
            blocks |= {(id(child), place): block for place, block in enumerate(inner)}
        elif children_of(child) and _NUMBERED.search(child.name):
            blocks[id(child)] = child.weights
        elif match := _IN_BLOCK.match(child.name):
            blocks[match[1]] += child.weights
    return list(blocks.values())


def _repeated_blocks(layer: Any) -> list[list[Variable]]:
    """The outermost layers of which there are several, if they are more than Keras's own."""
    children = children_of(layer)
    counts = Counter(map(type, children))
    blocks = []
    for child in children:
        is_own = not type(child).__module__.startswith("keras.")
        if is_own and counts[type(child)] > 1 and children_of(child):
            blocks.append(child.weights)
        else:
            blocks += _repeated_blocks(child)
    return blocks
