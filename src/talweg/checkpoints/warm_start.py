"""Loading what fits of a checkpoint into a model that has changed since."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from talweg._core import checks
from talweg._core.keras_hooks.held_optimizers import optimizers_of
from talweg.backend import Variable, native
from talweg.checkpoints import restarts, walk
from talweg.checkpoints.capturing import locate_weights, ready
from talweg.checkpoints.keyed_tables import KeyedMoves
from talweg.checkpoints.loading import Checkpoint, writing_from
from talweg.checkpoints.matching import matching_layers
from talweg.checkpoints.moving import Move, Source, assign
from talweg.checkpoints.planning import Planner
from talweg.checkpoints.renumbering import Plan
from talweg.checkpoints.vocabularies import Vocabularies
from talweg.checkpoints.warm_state import LEFT, load_state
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
        left: For each weight that kept its value, or that of one feature's rows, the reason.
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
    model: Any, checkpoint: Checkpoint, vocabularies: Vocabularies, restart_schedule: bool
) -> WarmStart:
    ready(model, with_optimizer=checkpoint.has_optimizer)
    if restart_schedule and not optimizers_of(model):
        checks.reject("restart_schedule", True, "False for a model that is not compiled")
    contents, report = checkpoint.contents, WarmStart()
    planner = Planner(model, contents, vocabularies)
    keys = _saved_keys(model, contents)
    first_keys = {weight: found[0] for weight, found in keys.items() if found}
    keyed = KeyedMoves(model, contents, first_keys)
    sources = _sources(model, contents, keys, planner.plans(first_keys) | keyed.plans, report)
    report.left = planner.left_in_part | report.left
    if not sources:
        raise ValueError(f"Nothing in {checkpoint.candidate.path!r} fits the model:\n{report}")
    planner.lookups.complete(checkpoint.candidate.path)
    weights = model.weights  # Keras walks the whole model for each read
    with writing_from(checkpoint.candidate.path):
        keyed.before_loading()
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
    keyed.after_loading()
    for name, optimizer in optimizers_of(model).items():
        if restart_schedule:
            has_one = restarts.begin_again(model, optimizer)
            report.optimizers[name] += (
                "; its schedule begins again" if has_one else "; it has no schedule to restart"
            )
        elif not report.optimizers[name].startswith(LEFT):
            restarts.go_on(model, optimizer, contents.details.get("restarts", {}).get(name, {}))
    return report


def _sources(
    model: Any,
    contents: Contents,
    keys: dict[int, list[str]],
    plans: dict[int, Plan],
    report: WarmStart,
) -> dict[int, Source]:
    """By the weights' places."""
    tables = {id(table) for each in optimizers_of(model).values() for table in _tables_of(each)}
    sources, used = {}, set[str]()
    for place, weight in enumerate(model.weights):
        key, plan = next(iter(keys.get(id(weight), ())), None), plans.get(id(weight))
        if id(weight) not in keys:
            report.left[weight.path] = "Keras does not file it as it is"
        elif key is None:
            report.left[weight.path] = "it is not in the checkpoint"
        elif isinstance(move := _fit(weight, contents.lazily(key), plan, tables), str):
            report.left[weight.path] = move
        else:
            sources[place] = Source(key, move)
            if move:
                report.moved[weight.path] = move.count()
            else:
                report.loaded.append(weight.path)
            used |= {each.rpartition("/")[0] for each in keys[id(weight)]}
    of_weights = _groups_with_weights(contents)
    report.unused = [contents.layer_names[group] for group in of_weights if group not in used]
    return sources


def _saved_keys(model: Any, contents: Contents) -> dict[int, list[str]]:
    """By the `id`s of the weights that Keras files, their arrays in the checkpoint.

    A shared weight has one for each of its layers. The first is the one that its state goes by.
    """
    held = list(optimizers_of(model).values())
    recording = walk.record(model, held, are_hidden=True, as_archive=False)
    ours, _ = locate_weights(model, recording)
    groups = matching_layers(recording.layer_names, contents.layer_names)
    aliases, main = contents.details.get("aliases", {}), set(contents.details.get("weights", ()))

    def saved_keys(key: str) -> list[str]:
        places = (each.rpartition("/") for each in _with_aliases(key, recording.aliases))
        matches = (f"{groups.get(group)}/{name}" for group, _, name in places)
        found = [x for k in matches if k in contents.arrays for x in _with_aliases(k, aliases)]
        return sorted(found, key=lambda each: each not in main)

    return {weight: saved_keys(key) for weight, key in ours.items()}


def _with_aliases(key: str, aliases: dict[str, str]) -> list[str]:
    main = aliases.get(key, key)
    return [main, *(alias for alias in aliases if aliases[alias] == main)]


def _tables_of(optimizer: Any) -> list[Variable]:
    return [table for each in unwrapped(optimizer) for table in getattr(each, "tables", list)()]


def _groups_with_weights(contents: Contents) -> list[str]:
    not_layers = tuple(f"{p}/" for p in ("optimizer", *contents.details.get("optimizers", ())))
    groups = dict.fromkeys(key.rpartition("/")[0] for key in contents.arrays)
    return [g for g in groups if g in contents.layer_names and not g.startswith(not_layers)]


def _fit(weight: Variable, saved: AnyArray, plan: Plan, tables: set[int]) -> Plan:
    """How it is loaded: by rows, or whole; or why it is not."""
    shape = tuple(weight.shape)
    if (saved.dtype.kind in "iub") != (np.dtype(weight.dtype).kind in "iub"):
        return f"the checkpoint has {saved.dtype}, and the model {weight.dtype}"
    if isinstance(plan, str) or (plan and plan.fits(saved.shape, shape)):
        return plan
    if saved.shape == shape:
        return None
    is_table = id(weight) in tables or weight.name == "embeddings"
    if is_table and saved.shape[1:] == shape[1:] and saved.shape[:1] < shape[:1]:
        return Move.of_growth(len(saved), shape[0])
    return f"the checkpoint has shape {saved.shape}, and the model {shape}"
