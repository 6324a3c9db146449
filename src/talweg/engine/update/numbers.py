"""One update's numbers for every set of variables; see `GroupScales`."""

from collections.abc import Sequence
from typing import NamedTuple

from talweg.backend import Tensor, native
from talweg.backend.protocol import scalars_of_sets
from talweg.engine.step import Step


class Numbers(NamedTuple):
    """The rate, the step's number, and the values of `Step.shared`.

    Attributes:
        by_set: The places of those that have a leading axis, with an entry for each set.
    """

    values: list[Tensor]
    by_set: tuple[int, ...]


class SetSteps:
    """Without groups there is one set. With them, one operation serves all sets at once."""

    def __init__(self, step: Step, by_set: Sequence[int] = ()) -> None:
        self.updates, self.shared_names = step.updates, list(step.shared)
        self._values, self._by_set = _numbers_of(step), tuple(by_set)
        self._numbers: dict[str, Numbers] = {}
        self._steps: dict[str, list[Step]] = {}

    @classmethod
    def of_vectors(cls, step: Step) -> "SetSteps":
        shapes = [getattr(number, "shape", ()) for number in _numbers_of(step)]
        return cls(step, [place for place, shape in enumerate(shapes) if len(shape)])

    @classmethod
    def stacked(cls, steps: Sequence[Step], dtype: str) -> "SetSteps":
        columns = zip(*(_numbers_of(step.astype(dtype)) for step in steps), strict=True)
        rate, number, *shared = (native.stack(list(column)) for column in columns)
        named = dict(zip(steps[0].shared, shared, strict=True))
        return cls(Step(rate, number, steps[0].updates, named), range(2 + len(shared)))

    def numbers(self, dtype: str) -> Numbers:
        if dtype not in self._numbers:
            values = [native.tensor(value, dtype) for value in self._values]
            self._numbers[dtype] = Numbers(values, self._by_set)
        return self._numbers[dtype]

    def of_set(self, place: int, dtype: str) -> Step:
        if dtype not in self._steps:
            rows = scalars_of_sets(*self.numbers(dtype), native.unstack)
            self._steps[dtype] = [
                Step(rate, number, self.updates, dict(zip(self.shared_names, shared, strict=True)))
                for rate, number, *shared in rows
            ]
        return self._steps[dtype][place if self._by_set else 0]


def _numbers_of(step: Step) -> list[Tensor]:
    return [step.learning_rate, step.number, *step.shared.values()]
