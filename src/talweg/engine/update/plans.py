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


class Fused(NamedTuple):
    """The places of the members that are left, and the `id`s of the variables that are written."""

    left: Sequence[int]
    written: frozenset[int]


class Fusion:
    """Keeps a plan for as long as the members and the settings stay the same."""

    def __init__(self) -> None:
        self._plans = 0
        self._planned_for: Any = None
        self._groups: list[Group] = []
        self._result = Fused([], frozenset())

    def run(
        self,
        settings: Callable[[], Any],
        members: Sequence[Any],
        inputs: Sequence[Tensor],
        scalars: Callable[[str], list[Tensor]],
        kind_of: Callable[[Any], Hashable | None],
        job_for: Callable[[list[Any]], FusedJob],
    ) -> Fused:
        """Run what can be fused.

        Args:
            settings: Gives all that a compiled function has built in.
            members: Anything with a `dtype`, one for each of `inputs`, unless jobs have sources.
            scalars: This call's scalars in a dtype.
            kind_of: Equal for members that can share a job; None for one that has none.
            job_for: The job for members of one kind.
        """
        if not native.can_fuse_now():
            return Fused(range(len(members)), frozenset())
        if self._planned_for != (wanted := (settings(), members)):
            self._plans += 1
            self._plan(members, kind_of, job_for)
            self._planned_for = wanted
        for places, runner, dtype in self._groups:
            runner([inputs[place] for place in places] if inputs else [], scalars(dtype))
        return self._result

    def forget(self) -> None:
        self._planned_for = None

    def _plan(self, members: Sequence[Any], kind_of: Any, job_for: Any) -> None:
        kinds = defaultdict(list)
        for place, member in enumerate(members):
            kinds[kind_of(member) if self._plans <= _MOST_PLANS else None].append(place)
        groups, left, written = [], kinds.pop(None, []), set[int]()
        for places in kinds.values():
            job = job_for([members[place] for place in places])
            if runner := native.fuse(job):
                written |= {id(variable) for each in job.targets for variable in each}
                groups.append(Group(places, runner, members[places[0]].dtype))
            else:
                left += places
        self._groups, self._result = groups, Fused(left, frozenset(written))
