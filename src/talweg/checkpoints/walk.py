"""Keras's own walk over a model's state, into and out of arrays in memory.

Keras decides what a layer saves and under which path. So that this holds on every version, Keras
is asked to save or load a holder of the model, whose turn comes first and diverts the rest from the
file. Nothing of the model is changed for that.
"""

import json
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from talweg._core import memory
from talweg._core.keras_hooks import patches
from talweg.backend import Variable, native, processes
from talweg.checkpoints.moving import assign
from talweg.store.formats.contents import MEMBERS, Array, Contents, LazyArrays, bytes_array
from talweg.store.formats.keras_file import WEIGHTS_MEMBER
from talweg.store.formats.pieces import PIECE_SIZE, Pieces
from talweg.store.formats.tiles import Joined, Sharded, Tile

_MODEL, _UNREACHED = "model", "unreached_optimizers"


class _Holder(keras.layers.Layer):
    """Keras goes through the attributes in alphabetical order, and visits each object once."""

    def __init__(
        self, model: Any, optimizers: Sequence[Any], are_hidden: bool, divert: Callable[..., None]
    ) -> None:
        super().__init__(name="holder")
        self.built, self._divert = True, divert
        held = {_MODEL: model, "hidden" if are_hidden else _UNREACHED: list(optimizers)}
        self.__dict__.update(held)  # past Keras's tracking of attributes

    def get_config(self) -> dict[str, Any]:
        return {_MODEL: vars(self)[_MODEL]}

    def save_own_variables(self, store: Any) -> None:
        self._divert(store)

    def load_own_variables(self, store: Any) -> None:
        self._divert(store)


def _group_at(path: str) -> str | None:
    """From a path beneath the holder to the group in the model's own file."""
    first, _, rest = path.partition("/")
    if first == _MODEL:
        return f"{rest}/vars" if rest else "vars"
    return f"{path}/vars" if first == _UNREACHED else None


def borrowed(variable: Variable) -> Any:
    """The value, in the variable's own memory if that is on the host. It may be `Sharded`."""
    dtype = keras.backend.standardize_dtype(variable.dtype)
    if dtype == "string" or 0 in variable.shape:
        return np.asarray(keras.ops.convert_to_numpy(variable))
    return _sharded(value := native.read(variable), variable.path) or memory.on_host(value)


def _sharded(x: Any, name: str) -> Sharded | None:
    if not (keras.ops.is_tensor(x) and (shards := processes.shards(x, name))):
        return None
    tiles = [
        Tile(worker, start, shape, None if own is None else memory.on_host(own))
        for worker, start, shape, own in shards
    ]
    return Sharded(tuple(x.shape), np.dtype(x.dtype), tiles)


@dataclass
class Recording:
    """
    Attributes:
        keys: By a variable's `id`, the last array that Keras was given it for.
        aliases: For a variable that several layers share, from its other arrays to that one.
        groups: By their `id`s, the groups of the layers that were asked for.
    """

    arrays: dict[str, Any] = field(default_factory=dict)
    layer_names: dict[str, str] = field(default_factory=dict)
    keys: dict[int, str] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)
    groups: dict[int, str] = field(default_factory=dict)

    def note(self, variable: Variable, key: str) -> None:
        if earlier := self.keys.get(id(variable)):
            others = [alias for alias, main in self.aliases.items() if main == earlier]
            self.aliases |= dict.fromkeys([*others, earlier], key)
        self.arrays[key], self.keys[id(variable)] = borrowed(variable), key


class _Writing(dict[str, Any]):
    takes_variables = True

    def __init__(self, recording: Recording | None, group: str | None) -> None:
        self._recording, self.group = recording, group

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        if self._recording is None or self.group is None:
            return
        key = f"{self.group}/{name}"
        if isinstance(value, keras.Variable):
            self._recording.note(value, key)
        elif isinstance(value, np.ndarray):
            self._recording.arrays[key] = value
        else:
            sharded = _sharded(value, key)
            self._recording.arrays[key] = sharded or np.asarray(keras.ops.convert_to_numpy(value))


@contextmanager
def _undistributed() -> Iterator[None]:
    """Keras's first walk creates variables, which on JAX would wait for all other processes."""
    distribution = keras.distribution.distribution()
    keras.distribution.set_distribution(None)
    try:
        yield
    finally:
        keras.distribution.set_distribution(distribution)


def outline(model: Any, located: Sequence[Any]) -> Recording:
    """The layers' names and groups, without reading a variable."""
    return record(model, [], True, False, located, with_arrays=False)


def record(
    model: Any,
    optimizers: Sequence[Any],
    are_hidden: bool,
    as_archive: bool,
    located: Sequence[Any] = (),
    with_arrays: bool = True,
) -> Recording:
    """What `model.save` or else `model.save_weights` would write. It borrows where it can."""
    recording = Recording()

    def locate(layer: Any, store: _Writing) -> None:
        recording.groups[id(layer)] = store.group or ""

    def group_for(path: str, metadata: Mapping[str, str] | None = None) -> _Writing:
        if (group := _group_at(path)) and metadata:
            recording.layer_names[group] = metadata["name"]
        return _Writing(recording if with_arrays else None, group)

    def divert(store: Any) -> None:
        patches.divert_store(store, make=group_for)

    holder = _Holder(model, optimizers, are_hidden, divert)
    with tempfile.TemporaryDirectory() as scratch, _undistributed(), ExitStack() as hooks:
        for layer in located:
            hooks.enter_context(patches.noting_store(layer, partial(locate, layer)))
        if as_archive:
            keras.saving.save_model(holder, str(path := Path(scratch, "holder.keras")))
            recording.arrays |= _members(path, is_compiled=not are_hidden)
        else:
            keras.saving.save_weights(holder, str(Path(scratch, "holder.weights.h5")))
    # The holder is in a cycle, as every layer is. It must not keep the variables' memory with it.
    taken, recording = recording, Recording()
    return taken


def _members(path: Path, is_compiled: bool) -> dict[str, Array]:
    def without_compilation(entry: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in entry.items() if key != "compile_config"}

    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name != WEIGHTS_MEMBER]
        members = {n.replace(f"assets/{_MODEL}/", "assets/", 1): archive.read(n) for n in names}
    hook = None if is_compiled else without_compilation
    config = json.loads(members["config.json"], object_hook=hook)["config"][_MODEL]
    members["config.json"] = json.dumps(config).encode()
    return {MEMBERS + name: bytes_array(content) for name, content in members.items()}


class _Reading(LazyArrays):
    def __getitem__(self, key: str) -> Any:
        """A large array is read only once it is assigned, as from one of Keras's own files."""
        array = self.lazily(key)
        is_left = array.nbytes >= PIECE_SIZE or isinstance(array, Joined)
        return array if is_left else np.asarray(array)


def _takes(variable: Variable, failures: list[OSError], value: Any) -> bool:
    # Keras would have the processes send each other the whole value, to compare it.
    is_spread = isinstance(value, np.ndarray) and value.ndim and processes.is_spread(variable)
    if is_ours := bool(isinstance(value, Pieces) or is_spread) and value.shape == variable.shape:
        try:
            assign(variable, value, None)
        except OSError as error:  # Keras would make a ValueError of it
            failures.append(error)
    return is_ours


def replay(contents: Contents, model: Any, optimizers: Sequence[Any], are_hidden: bool) -> None:
    """As `model.load_weights` would, from a file with these contents."""
    groups: dict[str | None, dict[str, str]] = {group: {} for group in contents.layer_names}
    for key in contents.arrays:
        path, separator, name = f"/{key}".rpartition("/vars/")
        groups.setdefault((path + separator).strip("/"), {})[name] = key

    paths = [str(group).split("/") for group in groups]
    parents = {"/".join(parts[:end]) for parts in paths for end in range(len(parts))}

    def group_for(path: str) -> LazyArrays:
        keys = groups.get(_group_at(path), {})
        return _Reading(list(keys), lambda name: contents.lazily(keys[name]))

    def has_path(path: str) -> bool:
        return (_group_at(path) or "").removesuffix("vars").rstrip("/") in parents

    def divert(store: Any) -> None:
        patches.divert_store(store, get=group_for, has_path=has_path)

    failures: list[OSError] = []
    variables = [*model.weights, *(each for own in optimizers for each in own.variables)]
    with tempfile.TemporaryDirectory() as scratch, _undistributed(), ExitStack() as hooks:
        for variable in variables:
            take = partial(_takes, variable, failures)
            hooks.enter_context(patches.taking_assignments(variable, take))
        h5py.File(empty := str(Path(scratch, "empty.weights.h5")), "w").close()
        holder, skipped = _Holder(model, optimizers, are_hidden, divert), optimizers
        keras.saving.load_weights(holder, empty, objects_to_skip=skipped if are_hidden else None)
    if failures:
        raise failures[0]
