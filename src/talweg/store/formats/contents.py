"""A checkpoint as named arrays, whichever files hold them."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

import numpy as np

from talweg.store.formats.hashing import digest_of
from talweg.store.formats.pieces import AnyArray, Pieces, part_of
from talweg.store.formats.pieces import Array as Array

Manifest: TypeAlias = dict[str, Any]

OWN = "talweg_state/vars/"
"""Begins the keys of what talweg adds to a Keras file, where Keras does not look."""

DETAILS = f"{OWN}details"
MEMBERS = f"{OWN}members/"
"""Begins the keys of what a `.keras` archive holds beside the weights."""

METADATA = f"{MEMBERS}metadata.json"


def bytes_array(content: bytes) -> Array:
    return np.frombuffer(content, "uint8")


def json_array(value: Any) -> Array:
    return bytes_array(json.dumps(value).encode())


@dataclass(frozen=True)
class Contents:
    """
    Attributes:
        arrays: By their paths in Keras's weights file.
        layer_names: By the paths of that file's groups "vars".
        part: Of one that is about to be saved, this worker's tiles of the sharded arrays.
    """

    arrays: Mapping[str, Array]
    layer_names: dict[str, str]
    manifest: Manifest
    known_digests: dict[str, str] = field(default_factory=dict)
    part: "Contents | None" = None

    @cached_property
    def details(self) -> dict[str, Any]:
        """Empty for a file from talweg 0.1."""
        return json.loads(self.arrays[DETAILS].tobytes()) if DETAILS in self.arrays else {}

    def lazily(self, key: str) -> AnyArray:
        return self.arrays.lazily(key) if isinstance(self.arrays, LazyArrays) else self.arrays[key]

    def essential_keys(self) -> list[str]:
        """Without the merged weights that follow from others."""
        return [key for key in self.arrays if key not in self.details.get("merged", ())]

    def digests(self) -> dict[str, str]:
        if not self.known_digests:
            self.known_digests.update((k, digest_of(self.lazily(k))) for k in self.essential_keys())
        return self.known_digests

    def fingerprint(self) -> "Fingerprint":
        digests = self.digests() | (self.part.digests() if self.part else {})
        return Fingerprint({k: d for k, d in digests.items() if k != METADATA}, self.manifest)

    def detached(self) -> Self:
        """With memory of its own, where it had borrowed that of variables."""
        return replace(self, arrays={key: array.copy() for key, array in self.arrays.items()})


class Fingerprint(NamedTuple):
    """Tells whether a model has changed since it was saved."""

    digests: dict[str, str]
    manifest: Manifest


class LazyArrays(Mapping[str, Array]):
    """Reads each array when it is asked for, so that only one is in memory at a time."""

    def __init__(self, keys: list[str], read: Callable[[str], AnyArray]) -> None:
        self._keys, self._read = dict.fromkeys(keys), read

    def lazily(self, key: str) -> AnyArray:
        """A large array is not read yet."""
        if key not in self._keys:
            raise KeyError(key)
        return self._read(key)

    def __getitem__(self, key: str) -> Array:
        return np.asarray(self.lazily(key))

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def merged_weight(read: Callable[[str], AnyArray], recipe: Mapping[str, Any]) -> AnyArray:
    """A weight with its LoRA factors multiplied in, as Keras files it. In pieces, if it is."""
    weight, first, second = map(read, recipe["keys"])
    second = np.asarray(second)

    def merged(rows: slice) -> Array:
        product = np.matmul(part_of(first, rows), second)
        return np.asarray(part_of(weight, rows) + recipe["scale"] * product, weight.dtype)

    def fill(target: Array, start: int) -> None:
        target[...] = merged(slice(start, start + len(target)))

    if isinstance(weight, Pieces):
        return replace(weight, fill=fill)
    return merged(slice(0, len(weight)))
