"""Which weights the lookups of a model feed, as far as its graph shows."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import keras

from talweg._core.keras_hooks import keras_private, layer_state
from talweg.checkpoints.lookups import worker_of

IDS, COLUMNS, UNCLEAR = "ids", "columns", "unclear"

# Keras's layers and operations, by name, as the classes of the latter are not public.
_RESHAPING = {"Cast", "Dropout", "ExpandDims", "Flatten", "Identity", "Reshape", "Squeeze"}
_RESHAPING |= {"TFDIdentity"}
_JOINING = {"Concatenate", "TFDConcat"}
_REARRANGING = {"GetItem", "Permute", "Repeat", "RepeatVector", "Stack", "Tile", "Transpose"}
_ENCODING = {"CategoryEncoding", "MultiHot", "OneHot"}
_NORMALIZING = keras.layers.BatchNormalization, keras.layers.LayerNormalization


class Feed(NamedTuple):
    """How a lookup's result reaches a tensor or a weight.

    Attributes:
        lookup: Its place among the model's lookups.
        form: As `IDS`; as `width` `COLUMNS` from `start` on; or in a way that is `UNCLEAR`.
    """

    lookup: int
    form: str
    start: int = 0
    width: int = 0


class _Flow(NamedTuple):
    """What is known of a tensor. `makers` has the `id`s of the last layers with matrices."""

    feeds: tuple[Feed, ...] = ()
    makers: frozenset[int] = frozenset()


class Feeds:
    """
    Attributes:
        of_weights: By a weight's `id`.
        upstream: For each lookup, those whose results it is given, as a crossing is.
        hidden: The `id`s of the layers whose output goes on into another matrix.
    """

    def __init__(self, model: Any, lookups: Sequence[Any]) -> None:
        self.of_weights = defaultdict[int, list[Feed]](list)
        self.upstream, self.hidden = defaultdict[int, set[int]](set), set[int]()
        self._numbers = {id(layer): number for number, layer in enumerate(lookups)}
        self._unreached = set(range(len(lookups)))
        self._result(model, [], [], None)
        # One that is called outside the graph, or names its outputs, may stand for any weight.
        self._feed(model.weights, [Feed(number, UNCLEAR) for number in sorted(self._unreached)])
        for feeds in self.of_weights.values():
            spans = sorted((f.start, f.start + f.width) for f in feeds if f.form == COLUMNS)
            if any(first[1] > second[0] for first, second in pairwise(spans)):
                feeds[:] = _unclear(feeds)  # a layer that is called on several inputs

    def direct(self, weight: Any) -> list[Feed]:
        return [feed for feed in self.of_weights.get(id(weight), ()) if feed.form != UNCLEAR]

    def _feed(self, weights: Iterable[Any], feeds: Sequence[Feed]) -> None:
        for weight in weights if feeds else ():
            self.of_weights[id(weight)] = list(
                dict.fromkeys([*self.of_weights[id(weight)], *feeds])
            )

    def _through_graph(self, model: Any, given: list[_Flow], outputs: list[Any]) -> _Flow:
        if len(given) != len(model.inputs):
            given = [_Flow(_unclear(_merged(given).feeds), _merged(given).makers)] * len(
                model.inputs
            )
        flows, waiting = dict(zip(map(id, model.inputs), given, strict=True)), list(outputs)
        while waiting:  # a deep model would be too much for a recursion
            if id(tensor := waiting.pop()) in flows:
                continue
            operation, _, inputs = keras_private.origin(tensor)
            inputs = [each for each in inputs if each.dtype != "bool"]  # a mask tells no ids apart
            if missing := [each for each in inputs if id(each) not in flows]:
                waiting += [tensor, *missing]
            else:
                before = [flows[id(each)] for each in inputs]
                flows[id(tensor)] = self._result(operation, before, inputs, tensor)
        return _merged([flows[id(tensor)] for tensor in outputs])

    def _result(self, operation: Any, given: list[_Flow], inputs: list[Any], output: Any) -> _Flow:
        """Where no graph shows the call, there are no `inputs` and no `output`."""
        if outputs := _outputs_of(operation):
            chosen = outputs if output is None else [outputs[keras_private.origin(output)[1]]]
            return self._through_graph(operation, given, chosen)
        feeds, makers = _merged(given)
        if id(operation) in self._numbers:
            return _Flow(self._looked_up(operation, feeds, output))
        if any(len(weight.shape) > 1 for weight in getattr(operation, "weights", ())):
            self.hidden |= makers
            makers = frozenset(map(id, keras_private.all_layers(operation)))
        if isinstance(operation, keras.layers.Embedding):
            self._feed(filter(has_ids, operation.weights), _only(IDS, feeds))
            return _Flow((), makers)
        if isinstance(operation, keras.layers.Dense):
            self._feed([w for w in operation.weights if w.name == "kernel"], _only(COLUMNS, feeds))
            return _Flow((), makers)
        if isinstance(operation, _NORMALIZING) and inputs and _is_on_last_axis(operation, output):
            self._feed(operation.weights, feeds := _only(COLUMNS, feeds))
        elif inputs and (kept := _kept(operation, given, inputs, output)) is not None:
            feeds = kept
        elif isinstance(operation, keras.Layer):
            feeds = self._through_call(operation, _unclear(feeds))
        else:
            feeds = _unclear(feeds)
        return _Flow(feeds, makers)

    def _looked_up(self, layer: Any, given: tuple[Feed, ...], output: Any) -> tuple[Feed, ...]:
        number, inner = self._numbers[id(layer)], worker_of(layer)
        if getattr(inner, "invert", False):
            return ()
        self._unreached.discard(number)
        self.upstream[number] |= {feed.lookup for feed in given if feed.form != UNCLEAR}
        if getattr(inner, "output_mode", "int") == "int":
            own = Feed(number, IDS)
        else:
            own = (
                Feed(number, COLUMNS, 0, _width(output))
                if _width(output)
                else Feed(number, UNCLEAR)
            )
        return own, *(feed for feed in given if feed.form == UNCLEAR and feed.lookup != number)

    def _through_call(self, layer: Any, given: tuple[Feed, ...]) -> tuple[Feed, ...]:
        """A `call` may hand any result within the layer to any part of it."""
        children = keras_private.child_layers(layer)
        results = [self._result(child, [], [], None) for child in children]
        loose = _unclear([*given, *_merged(results).feeds])
        for child in children if loose else ():
            self._result(child, [_Flow(loose)], [], None)
        self._feed(layer_state.own_weights(layer), loose)
        return loose


def has_ids(weight: Any) -> bool:
    """Of the weights of an `Embedding`: whether it has an entry for each id."""
    return weight.name != "lora_embeddings_b" and len(weight.shape) > 0


def _kept(
    operation: Any, given: list[_Flow], inputs: list[Any], output: Any
) -> tuple[Feed, ...] | None:
    """The feeds of the result, if the operation is known to leave ids as they are."""
    name = type(operation).__name__ if type(operation).__module__.startswith("keras.") else None
    feeds = _merged(given).feeds
    if name in _ENCODING and _width(output) and _is_on_last_axis(operation, output):
        return tuple(
            Feed(f.lookup, COLUMNS, 0, _width(output)) if f.form == IDS else Feed(f.lookup, UNCLEAR)
            for f in feeds
        )
    if name in _RESHAPING and _width(inputs[0]) == _width(output):
        return feeds
    if name in _JOINING and _is_on_last_axis(operation, output) and _width(output):
        start, joined = 0, list[Feed]()
        for flow, tensor in zip(given, inputs, strict=True):
            joined += [
                f._replace(start=f.start + start) if f.form == COLUMNS else f for f in flow.feeds
            ]
            start += _width(tensor)
        return tuple(joined) if start == _width(output) else None
    return _only(IDS, feeds) if name in _RESHAPING | _JOINING | _REARRANGING else None


def _outputs_of(operation: Any) -> list[Any]:
    """Empty for all but a model with a graph."""
    try:
        outputs = list(operation.outputs) if isinstance(operation, keras.Model) else []
    except (AttributeError, TypeError, ValueError):
        return []
    return outputs if all(isinstance(each, keras.KerasTensor) for each in outputs) else []


def _is_on_last_axis(operation: Any, output: Any) -> bool:
    axes = keras.tree.flatten(getattr(operation, "axis", -1))
    return axes in ([-1], [len(output.shape) - 1])


def _width(tensor: Any) -> int:
    """0 if it is not known."""
    return int(tensor.shape[-1] or 0) if tensor is not None and tensor.shape else 0


def _merged(flows: list[_Flow]) -> _Flow:
    feeds = dict.fromkeys(feed for flow in flows for feed in flow.feeds)
    return _Flow(tuple(feeds), frozenset[int]().union(*(flow.makers for flow in flows)))


def _only(form: str, feeds: Iterable[Feed]) -> tuple[Feed, ...]:
    """Those of another form become unclear."""
    return tuple(dict.fromkeys(f if f.form == form else Feed(f.lookup, UNCLEAR) for f in feeds))


def _unclear(feeds: Iterable[Feed]) -> tuple[Feed, ...]:
    return _only(UNCLEAR, feeds)
