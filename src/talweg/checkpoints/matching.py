"""Which layer of a checkpoint is which of a model that has changed.

A layer is given by its group in Keras's weights file, such as "layers/dense_1/vars".
"""

import re
from collections import Counter
from functools import partial

import keras

_ROOT = "vars"


def matching_layers(ours: dict[str, str], saved: dict[str, str]) -> dict[str, str]:
    """From the layers' names, by their groups, to the saved group for each of ours that has one.

    Within matching parents, a name that the user gave decides, and otherwise the place. A name
    that is unique also finds a layer that has moved, unless it moved between two named ones.
    """
    is_automatic = partial(_is_automatic, _class_names(keras.layers.Layer))
    by_parent = {(_parent(group, saved), name): group for group, name in saved.items()}
    counts = Counter([*saved.values(), *ours.values()])
    unique = {name: group for group, name in saved.items() if counts[name] == 2}

    def is_named(group: str, names: dict[str, str]) -> bool:
        return group != _ROOT and not is_automatic(names[group])

    matches = {_ROOT: _ROOT}
    for group in sorted(ours.keys() - {_ROOT}, key=len):
        name, parent = ours[group], _parent(group, ours)
        if not is_automatic(name):
            match = by_parent.get((matches.get(parent, ""), name))
            if not match and (moved := unique.get(name)):
                is_other = is_named(parent, ours) and is_named(_parent(moved, saved), saved)
                match = None if is_other else moved
        elif parent in matches:
            place = _folder(matches[parent]) + group.removeprefix(_folder(parent))
            match = place if place in saved and is_automatic(saved[place]) else None
        else:
            match = None
        if match:
            matches[group] = match
    return matches


def _folder(group: str) -> str:
    return group.removesuffix(_ROOT)


def _parent(group: str, layers: dict[str, str]) -> str:
    parts = group.split("/")[:-2]
    while parts and "/".join([*parts, _ROOT]) not in layers:
        parts.pop()
    return "/".join([*parts, _ROOT])


def _is_automatic(class_names: set[str], name: str) -> bool:
    """Such a name, as "dense_3", depends on what else the process has built."""
    return re.sub(r"_\d+$", "", name).replace("_", "") in class_names


def _class_names(cls: type) -> set[str]:
    return {cls.__name__.lower().replace("_", "")}.union(*map(_class_names, cls.__subclasses__()))
