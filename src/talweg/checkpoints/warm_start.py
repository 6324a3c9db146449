"""Loading what fits of a checkpoint into a model that has changed since."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.backend import Variable, native
from talweg.checkpoints import walk
from talweg.checkpoints.capturing import locate_weights, ready
from talweg.checkpoints.loading import Checkpoint, writing_from
from talweg.checkpoints.matching import matching_layers
from talweg.checkpoints.moving import Move, Source, Vocabulary, assign, checked_vocabularies
from talweg.checkpoints.warm_state import load_state
from talweg.engine.state.debts import forgive_rows
from talweg.store.formats.contents import Contents
from talweg.store.formats.pieces import AnyArray
from talweg.wrappers.nesting import unwrapped


@dataclass
class WarmStart:
    """The report of what `ModelSaver.warm_start` did. Print it to see a table.

    Attributes:
        loaded: The paths of the weights that were loaded whole.
        moved: For each table that was loaded row by row, how many rows came from the checkpoint.
        left: For each weight that kept its value, the reason.
        unused: The names of the checkpoint's layers of which nothing was loaded.
        optimizers: For each of the model's optimizers, what became of its state.

    Example:
        >>> def model_with(rows):
        ...     items = keras.layers.Embedding(rows, 2, name="items")
        ...     return keras.Sequential([keras.Input((), dtype="int32"), items], name="shop")
        >>> saver = talweg.checkpoints.ModelSaver("run")
        >>> candidate = saver.save_latest(model_with(rows=3), step=1)
        >>> print(saver.warm_start(model_with(rows=5), candidate))
        moved   shop/items/embeddings: 3 rows
    """

    loaded: list[str] = field(default_factory=list)
    moved: dict[str, int] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    optimizers: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return "\n".join(
            [
                *(f"loaded  {path}" for path in self.loaded),
                *(f"moved   {path}: {rows:,} rows" for path, rows in self.moved.items()),
                *(f"left    {path}: {reason}" for path, reason in self.left.items()),
                *(f"unused  the checkpoint's layer {name}" for name in self.unused),
                *(f"state   {place}: {outcome}" for place, outcome in self.optimizers.items()),
            ]
        )


def warm_start(
    model: Any,
    checkpoint: Checkpoint,
    vocabularies: Mapping[str, tuple[Sequence[Any], Sequence[Any]]],
) -> WarmStart:
    ready(model, with_optimizer=checkpoint.has_optimizer)
    contents, report = checkpoint.contents, WarmStart()
    sources = _sources(model, contents, checked_vocabularies(model, vocabularies), report)
    if not sources:
        raise ValueError(f"Nothing in {checkpoint.candidate.path!r} fits the model:\n{report}")
    weights = model.weights  # Keras walks the whole model for each read
    with writing_from(checkpoint.candidate.path):
        for place, (key, move) in sources.items():
            # The optimizer's copies follow, so that those of new rows start at their weights.
            assign(weights[place], contents.lazily(key), move)
        for name, optimizer in optimizers_of(model).items():
            report.optimizers[name] = load_state(model, name, optimizer, contents, sources)
    for place, (_, move) in sources.items():
        if move and move.axis == 0:
            is_new = np.ones(weights[place].shape[0], "bool")
            is_new[move.new_places] = False
            forgive_rows(weights[place], native.tensor(is_new, "bool"))
    return report


def _sources(
    model: Any, contents: Contents, vocabularies: dict[int, Vocabulary], report: WarmStart
) -> dict[int, Source]:
    """By the weights' places. Layers are compared as Keras files them."""
    held = list(optimizers_of(model).values())
    recording = walk.record(model, held, are_hidden=True, as_archive=False)
    keys, _ = locate_weights(model, recording)
    groups = matching_layers(recording.layer_names, contents.layer_names)
    tables = {id(table) for optimizer in held for table in _tables_of(optimizer)}
    sources = {}
    for place, weight in enumerate(model.weights):
        group, _, name = keys.get(id(weight), "").rpartition("/")
        key = f"{groups.get(group)}/{name}"
        if id(weight) not in keys:
            report.left[weight.path] = "Keras does not file it as it is"
        elif key not in contents.arrays:
            report.left[weight.path] = "it is not in the checkpoint"
        elif isinstance(move := _fit(weight, contents.lazily(key), vocabularies, tables), str):
            report.left[weight.path] = move
        else:
            sources[place] = Source(key, move)
            if move:
                report.moved[weight.path] = move.count()
            else:
                report.loaded.append(weight.path)
    used = {source.key.rpartition("/")[0] for source in sources.values()}
    of_weights = _groups_with_weights(contents)
    report.unused = [contents.layer_names[group] for group in of_weights if group not in used]
    return sources


def _tables_of(optimizer: Any) -> list[Variable]:
    return [table for each in unwrapped(optimizer) for table in getattr(each, "tables", list)()]


def _groups_with_weights(contents: Contents) -> list[str]:
    not_layers = tuple(f"{p}/" for p in ("optimizer", *contents.details.get("optimizers", ())))
    groups = dict.fromkeys(key.rpartition("/")[0] for key in contents.arrays)
    return [g for g in groups if g in contents.layer_names and not g.startswith(not_layers)]


def _fit(
    weight: Variable, saved: AnyArray, vocabularies: dict[int, Vocabulary], tables: set[int]
) -> Move | str | None:
    """How it is loaded: by rows, or whole; or why it is not."""
    shape = tuple(weight.shape)
    if (saved.dtype.kind in "iub") != (np.dtype(weight.dtype).kind in "iub"):
        return f"the checkpoint has {saved.dtype}, and the model {weight.dtype}"
    if id(weight) in vocabularies and (move := vocabularies[id(weight)].move(saved.shape, shape)):
        return move
    if saved.shape == shape:
        return None
    is_table = id(weight) in tables or weight.name == "embeddings"
    if is_table and saved.shape[1:] == shape[1:] and saved.shape[:1] < shape[:1]:
        return Move.of_growth(len(saved), shape[0])
    return f"the checkpoint has shape {saved.shape}, and the model {shape}"
