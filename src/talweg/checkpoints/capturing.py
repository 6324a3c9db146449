"""A model's whole state as a checkpoint's contents: Keras's file, and all that that leaves out."""

from collections import defaultdict
from typing import Any

import keras
import ml_dtypes
import numpy as np

from talweg._core import keras_versions
from talweg._core.building import build_optimizer
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.backend import Variable, processes
from talweg.checkpoints import (
    lora,
    manifest,
    optimizers,
    plain_state,
    restarts,
    spans,
    trained,
    walk,
)
from talweg.checkpoints.feeds import Feeds
from talweg.checkpoints.lookups import Lookup, lookup_layers, reusing_assets
from talweg.checkpoints.walk import Recording, borrowed
from talweg.layers.keyed_embedding import keep_optimizers_true
from talweg.store.formats.contents import DETAILS, OWN, Contents, json_array, merged_weight
from talweg.store.formats.tiles import Sharded, separated


def ready(model: Any, with_optimizer: bool) -> None:
    """Make sure that all the state exists, and is in the variables."""
    if not isinstance(model, keras.Model):
        raise TypeError(f"`model` must be a Keras model. Received: model={model!r}")
    if not model.built:
        raise ValueError(f"The model {model.name!r} is not built. Call it on a batch first.")
    keras_versions.sync_state(model)
    if with_optimizer:
        build_optimizer(model)
    keep_optimizers_true(model)


def capture(
    model: Any, with_optimizer: bool, as_archive: bool, progress: Any = None, run: Any = None
) -> Contents:
    """The arrays borrow the variables' memory, so they hold only until training goes on."""
    held, lookups = optimizers_of(model), lookup_layers(model)
    with reusing_assets(lookups):
        recording = walk.record(model, list(held.values()), not with_optimizer, as_archive, lookups)
    arrays, weights = recording.arrays, model.weights
    # Among TensorFlow's workers, reading a metric is a collective, and only the first one saves.
    is_collective = processes.count(model) > 1 and keras.backend.backend() == "tensorflow"
    metrics = [] if is_collective else model.metrics_variables
    keys, unclaimed = locate_weights(model, recording)
    states = recurrent_states(model)
    for place, variable in enumerate((*weights, *metrics, *states)):
        if id(variable) not in keys:
            keys[id(variable)] = f"{OWN}variable_{place}"
            arrays[keys[id(variable)]] = borrowed(variable)
    details = {
        "weights": [keys[id(weight)] for weight in weights],
        "loaded_by_keras": [id(weight) in recording.keys for weight in weights],
        "metrics": [keys[id(variable)] for variable in metrics],
        "merged": _merged(model, arrays, keys, unclaimed),
        "trainable": optimizers.trainable_places(model),
        "trained": trained.describe(model, held.values()),
        "optimizers": {p: optimizers.describe(o, model) for p, o in held.items() if with_optimizer},
        "run": plain_state.packed(run, arrays),
    }
    if states:
        details["states"] = [keys[id(state)] for state in states]
    if recording.aliases:
        details["aliases"] = recording.aliases
    if lookups:
        details |= _of_lookups(model, lookups, recording, keys)
    if with_optimizer and (learnt := spans.describe(model)):
        details["spans"] = learnt
    if with_optimizer and (starts := restarts.describe(model)):
        details["restarts"] = starts
    arrays[DETAILS] = json_array(details)
    described = manifest.describe(model, with_optimizer, progress)
    return separated(Contents(arrays, recording.layer_names, described))


def _of_lookups(
    model: Any, layers: list[Any], recording: Recording, keys: dict[int, str]
) -> dict[str, Any]:
    """Adds their tokens to the recording's arrays."""
    lookups = [Lookup.of(layer, recording.groups.get(id(layer), "")) for layer in layers]
    feeds = Feeds(model, layers)
    return {
        "lookups": [each.record(number, recording.arrays) for number, each in enumerate(lookups)],
        "feeds": {keys[id(w)]: found for w in model.weights if (found := feeds.direct(w))},
    }


def recurrent_states(model: Any) -> list[Variable]:
    """What stateful layers carry from batch to batch, and Keras does not count as weights."""
    layers = [
        each for each in keras_private.all_layers(model) if isinstance(each, keras.layers.RNN)
    ]
    states = keras.tree.flatten([layer.states for layer in layers if layer.stateful])
    return [state for state in states if isinstance(state, keras.Variable)]


def locate_weights(model: Any, recording: Recording) -> tuple[dict[int, str], dict[str, list[str]]]:
    """By their `id`s, the arrays that hold weights as they are; and the others, by layer name."""
    keys, unclaimed = dict(recording.keys), defaultdict(list)
    claimed = set(keys.values())
    for key in recording.arrays:
        if key not in claimed and (name := recording.layer_names.get(key.rpartition("/")[0])):
            unclaimed[name].append(key)
    if all(id(weight) in keys for weight in model.weights):
        return keys, unclaimed
    for layer in reversed(keras_private.all_layers(model)):  # a layer may have given Keras a copy
        if not unclaimed[layer.name]:
            continue
        for weight in layer.weights:
            equal = (k for k in unclaimed[layer.name] if _is_copy(recording.arrays[k], weight))
            if id(weight) not in keys and (copy := next(equal, None)):
                keys[id(weight)] = copy
                unclaimed[layer.name].remove(copy)
    return keys, unclaimed


def _is_copy(array: Any, weight: Variable) -> bool:
    if array.shape != tuple(weight.shape) or array.dtype.name != weight.dtype:
        return False
    if isinstance(array, Sharded) or isinstance(own := borrowed(weight), Sharded):
        return False  # so that all workers decide alike
    ours, theirs = (np.ravel(x).view("uint8") for x in (own, array))
    return np.array_equal(ours[:64], theirs[:64]) and np.array_equal(ours, theirs)


def _merged(
    model: Any, arrays: dict[str, Any], keys: dict[int, str], unclaimed: dict[str, list[str]]
) -> dict[str, Any]:
    """How to compute each weight that Keras files with its LoRA factors multiplied in.

    Deltas leave these out, as they change whole while the weight itself is frozen.
    """
    recipes = {}
    for layer in keras_private.all_layers(model):
        factors = lora.factors(layer)
        if not factors or layer.quantization_mode:
            continue
        parts = [keys[id(weight)] for weight in (layer.weights[0], *factors)]
        if any(isinstance(arrays[key], Sharded) for key in (*parts, *unclaimed[layer.name])):
            continue
        recipe = {"keys": parts, "scale": lora.scale(layer)}
        computed = merged_weight(arrays.__getitem__, recipe)
        if key := next((k for k in unclaimed[layer.name] if _is_close(arrays[k], computed)), None):
            recipes[key] = recipe
            unclaimed[layer.name].remove(key)
    return recipes


def _is_close(filed: Any, computed: Any) -> bool:
    """Up to rounding. Many layers share a name, so the first entries are compared first."""
    if (filed.shape, filed.dtype) != (computed.shape, computed.dtype):
        return False
    tolerance = max(float(ml_dtypes.finfo(filed.dtype).eps), 1e-5)
    theirs, ours = filed.ravel(), computed.ravel()
    return all(
        np.allclose(theirs[:end].astype("float32"), ours[:end].astype("float32"), tolerance, 1e-6)
        for end in (64, None)
    )
