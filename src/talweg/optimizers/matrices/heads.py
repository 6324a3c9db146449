"""Finding the layers that make a model's outputs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras

from talweg._core.keras_hooks import keras_private
from talweg._core.layers import is_normalization
from talweg.optimizers.matrices.reading import could_be_matrix, own_layouts


@dataclass
class Heads:
    """The layers whose kernels make the outputs.

    Attributes:
        guesses: Each layer or model whose `call` hides the order of the layers inside it, with
            those that are probably its heads. They are not among `layers`.
    """

    layers: list[Any] = field(default_factory=list)
    guesses: list[tuple[Any, list[Any]]] = field(default_factory=list)


class _Visit(NamedTuple):
    """A tensor on the way back from the outputs.

    Attributes:
        within: The nested models around it, outermost first, each with what it was called on.
        is_hidden: Whether weights or a normalization lie between it and that output.
    """

    tensor: Any
    within: tuple[tuple[Any, list[Any]], ...]
    is_hidden: bool


def find_heads(model: Any) -> Heads:
    """A head reaches an output, and feeds no other kernel and no normalization."""
    heads = Heads()
    if _is_backbone(model):
        return heads
    if _outputs_of(model):
        for layer, tensor, inputs in _last_calls(model):
            _add_heads_within(layer, _width(tensor), list(map(_width, inputs)), heads)
    elif not (inner := [layer for layer in model.layers if _has_matrices(layer)]):
        heads.layers.append(model)
    elif isinstance(model, keras.Sequential):
        heads.layers += _last_within(inner[-1])
    else:
        heads.guesses.append((model, _last_within(inner[-1])))
    return heads


def _last_calls(model: Any) -> list[tuple[Any, Any, list[Any]]]:
    """Each last layer with matrices, with its output and its inputs."""
    last, hidden, seen = {}, set(), set()
    waiting = [_Visit(tensor, ((model, []),), False) for tensor in _outputs_of(model)]
    while waiting:
        tensor, within, is_hidden = waiting.pop()
        key = id(tensor), tuple(id(given) for _, inputs in within for given in inputs), is_hidden
        if key in seen:
            continue
        seen.add(key)
        around, given = within[-1]
        if any(tensor is each for each in around.inputs):
            waiting += [_Visit(each, within[:-1], is_hidden) for each in given]
            continue
        operation, place, inputs = keras_private.origin(tensor)
        if not _is_backbone(operation) and (outputs := _outputs_of(operation)):
            waiting.append(_Visit(outputs[place], (*within, (operation, inputs)), is_hidden))
            continue
        has_matrices = _has_matrices(operation)
        if is_hidden:
            hidden.add(id(operation))
        elif has_matrices:
            last[id(operation)] = operation, tensor, inputs
        hides = is_hidden or has_matrices or is_normalization(operation)
        waiting += [_Visit(each, within, hides) for each in inputs]
    return [call for key, call in last.items() if key not in hidden]


def _add_heads_within(layer: Any, width: Any, input_widths: list[Any], heads: Heads) -> None:
    """Of a layer that holds others, only the shapes tell what it does."""
    if _is_backbone(layer):
        return
    holders = _kernel_holders(layer)
    fitting = [
        holder
        for holder in holders
        if any(layout.shape[-1] == width for layout in own_layouts(holder).values())
    ]
    if layer in holders:
        heads.layers.append(layer)
    elif isinstance(layer, keras.layers.TimeDistributed | keras.Sequential):
        heads.layers += _last_within(layer)
    elif len(holders) == 1 or (len(fitting) == 1 and width not in input_widths):
        heads.layers += fitting
    elif isinstance(layer, keras.Model) or (fitting and width not in input_widths):
        # A layer that keeps its input's width is a block, such as a transformer's.
        heads.guesses.append((layer, (fitting or holders)[-1:]))


def _last_within(layer: Any) -> list[Any]:
    """By its graph if it has one, and else by the order in which its layers were made."""
    if _is_backbone(layer) or _outputs_of(layer):
        return find_heads(layer).layers
    if isinstance(layer, keras.layers.TimeDistributed):
        return _last_within(layer.layer)
    return _kernel_holders(layer)[-1:]


def _kernel_holders(layer: Any) -> list[Any]:
    """It and the layers inside it, in order; but no recurrent cell, as that feeds itself."""
    holders = {
        key: each
        for each in keras_private.all_layers(layer)
        if not hasattr(each, "state_size")
        for key in own_layouts(each)
    }
    ordered = (holders[id(weight)] for weight in layer.weights if id(weight) in holders)
    return list({id(holder): holder for holder in ordered}.values())


def _outputs_of(operation: Any) -> list[Any]:
    """Empty for all but a model with a graph."""
    if not isinstance(operation, keras.Model):
        return []
    try:
        return [t for t in operation.outputs if isinstance(t, keras.KerasTensor)]
    except (AttributeError, TypeError, ValueError):
        return []


def _is_backbone(operation: Any) -> bool:
    """keras-hub's end in features, even where a kernel makes those, as BERT's pooler does."""
    return any(
        cls.__name__ == "Backbone" and cls.__module__.startswith("keras_hub")
        for cls in type(operation).__mro__
    )


def _has_matrices(operation: Any) -> bool:
    if not isinstance(operation, keras.Layer):
        return False
    return any(map(could_be_matrix, operation.weights)) or bool(_kernel_holders(operation))


def _width(tensor: Any) -> int | None:
    return tensor.shape[-1] if tensor.shape else None
