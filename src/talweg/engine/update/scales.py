"""The scales of one optimizer's groups, as its steps read them and its files hold them."""

import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from talweg._core import keras_versions
from talweg._core.notices import Notices
from talweg._core.paths import no_match_message
from talweg.backend import Tensor, Variable, native
from talweg.engine.groups import DECAY, Group, checked_groups
from talweg.engine.state.making import Maker
from talweg.engine.state.waiting import NamedState
from talweg.engine.update.preparation import Scales

_STATE_NAME = "group_scales"
_MEMBERS = "group_members"  # a checksum for each group, so that no group gets another's scales


class GroupScales:
    """One optimizer's groups. Variables that are in the same groups form a *set*.

    The scales live in one variable, so that a compiled step reads them anew at each call. Its last
    row holds ones.

    Attributes:
        sets: For each set, the places of its groups.
    """

    def __init__(
        self, name: str, given: Any, notices: Notices, after_write: Callable[[], None]
    ) -> None:
        self._name, self._notices, self._after_write = name, notices, after_write
        originals = [] if given is None else checked_groups(given)
        self.members = tuple(group._copy() for group in originals)
        for original, copy in zip(originals, self.members, strict=True):
            original._copies.add(copy)
            copy._holder = self
        self.variable: Variable | None = None
        self.sets: list[tuple[int, ...]] = []
        self._factors: list[np.ndarray[Any, Any]] = []
        self._placed_factors: list[Tensor] = []
        self._unchecked: NamedState = {}  # loaded before the build, which tells the members
        self._unloaded = self._values("float64")[:-1]

    def add_variable(self, maker: Maker, dtype: str) -> None:
        if self.members:
            values = self._values(dtype)
            self.variable = maker.add_variable(
                values.shape,
                lambda shape, dtype: native.tensor(values, dtype),
                dtype,
                name=_STATE_NAME,
            )
        if self._unchecked:
            self.load_named_state({_STATE_NAME: self._values("float64")[:-1], **self._unchecked})

    def _values(self, dtype: str) -> np.ndarray[Any, Any]:
        return np.array([*(group._scales for group in self.members), (1.0, 1.0)], dtype)

    def read_back(self) -> None:
        """Take over what has been loaded into the variable. A scale that it rounds stays exact."""
        if self.variable is None or native.is_within_step():
            return
        keras_versions.take_back_from_fit(self.variable)
        with native.eagerly():
            stored = self.variable.numpy() if native.has_value(self.variable) else None
        if stored is not None:
            for place, kind in np.argwhere(stored != self._values(stored.dtype)):
                self.members[place]._scales[kind] = float(str(stored[place, kind]))

    def write_through(self) -> None:
        if self.variable is not None:
            self.variable.assign(self._values(self.variable.dtype))
            self._after_write()

    def sort(
        self, variables: Sequence[Variable], all_variables: Sequence[Variable], has_decay: bool
    ) -> list[int]:
        """Each variable's set. `all_variables` has those of the other parts of a partition too."""
        shapes = zlib.crc32(repr([tuple(v.shape) for v in variables]).encode())
        memberships: list[list[int]] = [[] for _ in variables]
        places = {id(variable): place for place, variable in enumerate(variables)}
        for number, group in enumerate(self.members):
            if not (group._is_loaded and group._places and group._places[1] == shapes):
                chosen = group._selection.among(variables)
                group._places = [places[id(variable)] for variable in chosen], shapes
                self._check_matches(group, variables, all_variables)
            if group._scales[DECAY] not in (0, 1) and not has_decay:
                self._notices.warn(f"{group!r} has no decay to scale: set `weight_decay`.")
            for place in group._places[0]:
                memberships[place].append(number)
        self.sets = list(dict.fromkeys(map(tuple, memberships)))
        self._factors = [
            np.array([(*own[depth:], len(self.members))[0] for own in self.sets], "int32")
            for depth in range(max([1, *map(len, self.sets)]))
        ]
        self._placed_factors = []
        return [self.sets.index(tuple(own)) for own in memberships]

    def _check_matches(
        self, group: Group, variables: Sequence[Variable], all_variables: Sequence[Variable]
    ) -> None:
        selection = group._selection
        if not group._may_be_frozen:
            missing = selection.unmatched(variables)
        elif selection.among(all_variables) or group._is_loaded or selection.is_frozen():
            missing = []
        else:
            missing = [str(selection)]
        for each in missing:
            cure = " A frozen layer is not among them: leave it trainable, at `rate_scale=0`."
            message = no_match_message(f"In {group!r}, {each}", variables)
            self._notices.warn(message + cure * selection.is_frozen())

    def of_sets(self) -> Scales | None:
        if not self.members:
            return None
        factors = self._placed_factors
        if not factors or native.is_tracing():
            factors = [native.placed(native.tensor(f), self.variable) for f in self._factors]
            self._placed_factors = [] if native.is_tracing() else factors
        values = native.read(self.variable)
        scales = native.take(values, factors[0], 0)
        for rows in factors[1:]:
            scales = scales * native.take(values, rows, 0)
        return Scales(*native.unstack(scales, axis=1))

    def _checksums(self) -> list[int]:
        return [zlib.crc32(repr((group._places or [None])[0]).encode()) for group in self.members]

    def named_state(self) -> NamedState:
        if not self.members:
            return {}
        self.read_back()
        known = (
            self._unchecked if self.variable is None else {_MEMBERS: np.array(self._checksums())}
        )
        return {_STATE_NAME: self._values("float64")[:-1], **known}

    def load_named_state(self, state: NamedState) -> None:
        if (saved := state.get(_STATE_NAME)) is None:
            return
        if not self._unchecked:
            self._unloaded = self._values("float64")[:-1]
        self._unchecked, places = {}, list(range(len(saved)))
        if self.variable is None and _MEMBERS in state:
            self._unchecked = {_MEMBERS: state[_MEMBERS]}
        elif _MEMBERS in state:
            places = _places_among(state[_MEMBERS].tolist(), self._checksums())
        if not len(saved) == len(places) == len(self.members):
            self._notices.warn(
                f"The saved optimizer's {len(saved)} groups had other variables than those of "
                f"{self._name!r}. The saved scales were not loaded."
            )
            saved, places = self._unloaded, list(range(len(self.members)))
        for group, place in zip(self.members, places, strict=True):
            group._scales = saved[place].tolist()
        self.write_through()


def _places_among(saved: list[int | None], wanted: list[int]) -> list[int]:
    """Of those that are found. The groups may have been listed in another order."""
    places = []
    for checksum in filter(saved.__contains__, wanted):
        places.append(saved.index(checksum))
        saved[places[-1]] = None
    return places
