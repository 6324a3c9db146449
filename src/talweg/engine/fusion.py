"""Handing dense updates to the back end in groups, for it to fuse."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from talweg._core import checks
from talweg.backend import Tensor, native
from talweg.backend.protocol import FusedJob, Runner

_MOST_PLANS = 8  # beyond these, planning anew would cost more than fusing saves


def checked_jit_compile(value: Any) -> bool | str:
    if not isinstance(value, bool) and value != "auto":
        checks.reject("jit_compile", value, '"auto", True or False')
    return value if isinstance(value, bool) else "auto"


class Group(NamedTuple):
    """Members of one kind, by their places in a call."""

    places: list[int]
    runner: Runner
    dtype: str


class Fusion:
    """Keeps a plan for as long as the members and the owner's settings stay the same."""

    def __init__(self) -> None:
        self._plans = 0
        self._planned_for: Any = None
        self._groups: list[Group] = []
        self._left: list[int] = []
        self._targets: frozenset[int] = frozenset()
        self.written: frozenset[int] = frozenset()
        """The `id`s of the variables that the latest call has updated."""

    def run(
        self,
        owner: Any,
        members: Sequence[Any],
        inputs: Sequence[Tensor],
        scalars: Callable[[str], list[Tensor]],
        kind_of: Callable[[Any], Hashable | None],
        job_for: Callable[[list[Any]], FusedJob],
    ) -> Sequence[int]:
        """Run what can be fused, and return the places of the members that are left.

        Args:
            owner: The optimizer, whose plain attributes a compiled function has built in.
            members: Anything with a `dtype`, one for each of `inputs`, unless jobs have sources.
            scalars: This call's scalars in a dtype.
            kind_of: Equal for members that can share a job; None for one that has none.
            job_for: The job for members of one kind.
        """
        self.written = frozenset()
        if not native.can_fuse_now():
            return range(len(members))
        settings = [
            value
            for name, value in vars(owner).items()
            if type(value) in (bool, int, float, str) and name[0] != "_"
        ]
        if self._planned_for != (settings, members):
            self._planned_for, self._plans = (settings, members), self._plans + 1
            self._plan(members, kind_of, job_for)
        for places, runner, dtype in self._groups:
            runner([inputs[place] for place in places] if inputs else [], scalars(dtype))
        self.written = self._targets
        return self._left

    def forget(self) -> None:
        self._planned_for = None

    def _plan(self, members: Sequence[Any], kind_of: Any, job_for: Any) -> None:
        kinds = defaultdict(list)
        for place, member in enumerate(members):
            kinds[kind_of(member) if self._plans <= _MOST_PLANS else None].append(place)
        self._groups, self._left = [], kinds.pop(None, [])
        self._targets = frozenset()
        for places in kinds.values():
            job = job_for([members[place] for place in places])
            if runner := native.fuse(job):
                self._targets |= {id(variable) for each in job.targets for variable in each}
                self._groups.append(Group(places, runner, members[places[0]].dtype))
            else:
                self._left += places
