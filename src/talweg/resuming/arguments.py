"""From the arguments of `fit` to a feed, and to those that Keras still has to deal with."""

import inspect
import math
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.notices import Notices
from talweg.backend import processes
from talweg.backend.streams import stream_of
from talweg.checkpoints import teams
from talweg.resuming import pipelines
from talweg.resuming.arrays import ArrayBatches, as_arrays, count_samples, select
from talweg.resuming.feed import Feed
from talweg.resuming.indexed import DatasetBatches, IndexedFeed, Stretch
from talweg.resuming.streamed import StreamedFeed


def check_model(model: Any) -> None:
    if not isinstance(model, keras.Model) or not model.compiled:
        checks.reject("model", model, "a compiled Keras model")
    if processes.count(model) > 1 and (reason := processes.why_no_shared_run(model)):
        raise NotImplementedError(f"`KeepCheckpoints.fit` cannot train these workers: {reason}.")


def check_shards(model: Any, callbacks: list[Any], in_background: bool) -> None:
    """Refuse what would copy a sharded weight, before it fails at the end of an epoch."""
    if in_background:
        teams.refuse_shards(model, "`background=True`", "Use `incremental=True` to save sooner")
    for callback in callbacks:
        if getattr(callback, "restore_best_weights", False):
            teams.refuse_shards(model, "`restore_best_weights`", "Give `fit` `restore_best=True`")
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            teams.refuse_shards(model, "`ModelCheckpoint`", "Leave it out, and `export` afterwards")


def with_defaults(arguments: dict[str, Any]) -> dict[str, Any]:
    """It raises for an argument that `fit` lacks, before anything is read."""
    bound = inspect.signature(keras.Model.fit).bind(None, None, None, **arguments)
    bound.apply_defaults()
    return dict(bound.arguments)


def other_callbacks(arguments: dict[str, Any], keeper: Any) -> list[Any]:
    """Takes them out of `arguments`."""
    listed = keras.tree.flatten(arguments.pop("callbacks", []))
    return [callback for callback in listed if callback and callback is not keeper]


def feed_for(model: Any, x: Any, y: Any, seed: int, arguments: dict[str, Any]) -> Feed:
    """Takes the arguments that concern the training data out of `arguments`."""
    if pipelines.is_pipeline(model):
        x, y = pipelines.dataset_for(model, x, y, seed, arguments)
    shuffle, steps = arguments.pop("shuffle", True), arguments.pop("steps_per_epoch", None)
    steps = steps and checks.integer("steps_per_epoch", steps, 1)
    if arguments.get("validation_steps") and _shuffles(arguments.get("validation_data")):
        Notices().warn(
            "`validation_steps` takes other batches of shuffled data in each epoch. If this run is "
            "resumed, its scores will differ from an unbroken one's. Validate on a fixed part."
        )
    stream = stream_of(x)
    if stream is None and not isinstance(x, keras.utils.PyDataset):
        return IndexedFeed(_array_batches(x, y, shuffle, steps, seed, arguments), steps, seed)
    if y is not None:  # Keras refuses `sample_weight` and `validation_split` likewise
        raise ValueError(f"A dataset holds its own targets, so `y` must be None. Received: {y!r}")
    if stream is None:
        return IndexedFeed(DatasetBatches(x, shuffle, seed), steps, seed)
    if stream.has_one_pass and not steps and (epochs := arguments.get("epochs", 1)) > 1:
        checks.reject("epochs", epochs, "1 for a generator, unless `steps_per_epoch` divides it")
    return StreamedFeed(stream, steps, seed)


def _shuffles(source: Any) -> bool:
    if isinstance(source, keras.utils.PyDataset):
        return type(source).on_epoch_end is not keras.utils.PyDataset.on_epoch_end
    return bool((stream := stream_of(source)) and stream.shuffles())


def _array_batches(
    x: Any, y: Any, shuffle: Any, steps: int | None, seed: int, arguments: dict[str, Any]
) -> ArrayBatches:
    weights, share = arguments.pop("sample_weight", None), arguments.pop("validation_split", 0.0)
    if keras.tree.is_nested(y) and weights is not None and not keras.tree.is_nested(weights):
        weights = keras.tree.map_structure(lambda _: weights, y)
    given = (x, y, weights) if weights is not None else (x,) if y is None else (x, y)
    arrays = as_arrays(given)
    count = split = count_samples(arrays)
    if share and arguments.get("validation_data") is None:
        if not 0 < (split := math.floor(count * (1 - share))) < count:
            checks.reject("validation_split", share, f"a share that splits {count} samples")
        size = arguments.get("validation_batch_size") or arguments.get("batch_size") or 32
        arguments["validation_data"] = _for_validation(arrays, range(split, count), size)
    size = arguments.get("batch_size") or (math.ceil(split / steps) if steps else 32)
    return ArrayBatches(arrays, range(split), checks.integer("batch_size", size, 1), shuffle, seed)


def _for_validation(arrays: Any, samples: range, batch_size: int) -> Any:
    """Sparse and ragged samples go batch by batch, as a back end may need them dense."""
    if all(x is None or isinstance(x, np.ndarray) for x in keras.tree.flatten(arrays)):
        return select(arrays, slice(samples.start, None))
    batches = ArrayBatches(arrays, samples, batch_size, shuffle=False, seed=0)
    return Stretch(batches, batches.num_batches)
