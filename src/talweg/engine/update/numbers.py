"""The one place that packs a `Step` into a list of numbers for compiled code, and unpacks it."""

from collections.abc import Sequence

from talweg.backend import Tensor, native
from talweg.backend.protocol import scalars_of_sets
from talweg.engine.state.rounding import seed_for_kernels
from talweg.engine.step import Step


def _packed(step: Step) -> list[Tensor]:
    return [step.learning_rate, step.number, *step.shared.values()]


def unpacked(numbers: Sequence[Tensor], names: Sequence[str], updates: Tensor) -> Step:
    rate, number, *shared = numbers
    return Step(rate, number, updates, dict(zip(names, shared, strict=True)))


class StepNumbers:
    """One update's numbers for every set of variables; see `GroupScales`.

    Without groups there is one set. With them, one operation serves all sets at once.

    Attributes:
        names: Those of `Step.shared`.
        by_set: The places of the numbers that have a leading axis, with an entry for each set.
    """

    def __init__(self, step: Step, by_set: Sequence[int] = ()) -> None:
        self.updates, self.names, self.by_set = step.updates, tuple(step.shared), tuple(by_set)
        self._values = _packed(step)
        self._packed: dict[str, list[Tensor]] = {}
        self._steps: dict[str, list[Step]] = {}

    @classmethod
    def of_vectors(cls, step: Step) -> "StepNumbers":
        shapes = [getattr(number, "shape", ()) for number in _packed(step)]
        return cls(step, [place for place, shape in enumerate(shapes) if len(shape)])

    @classmethod
    def stacked(cls, steps: Sequence[Step], dtype: str) -> "StepNumbers":
        columns = zip(*(_packed(step.astype(dtype)) for step in steps), strict=True)
        vectors = [native.stack(list(column)) for column in columns]
        return cls(unpacked(vectors, list(steps[0].shared), steps[0].updates), range(len(vectors)))

    def packed(self, dtype: str) -> list[Tensor]:
        if dtype not in self._packed:
            self._packed[dtype] = [native.tensor(value, dtype) for value in self._values]
        return self._packed[dtype]

    def packed_for_tables(
        self, sets: list[int], totals: list[Tensor], with_seed: bool
    ) -> list[Tensor]:
        """With groups or `totals` each table has its own numbers, and all still share one call.

        The seed, for a kernel that rounds, comes last.
        """
        numbers = self.packed("float32")
        seeds = [seed_for_kernels(self.updates)] if with_seed else []
        if not (self.by_set or totals):
            return [native.reshape(x, ()) if len(x.shape) else x for x in numbers + seeds]
        places = native.constant(tuple(sets), "int32")
        zeros = native.zeros_like(native.tensor(places, "float32"))
        own = native.unstack(native.tensor(native.stack(totals), "float32"), 1) if totals else []
        return [
            native.take(x, places, 0) if place in self.by_set else x + zeros
            for place, x in enumerate(numbers)
        ] + [*own, *(seed + zeros for seed in seeds)]

    def of_sets(self, name: str, sets: list[int], dtype: str) -> Tensor:
        """One of `names`: a vector with an entry for each of `sets`, or a scalar for them all."""
        place = 2 + self.names.index(name)
        number = self.packed(dtype)[place]
        if place not in self.by_set:
            return number
        return native.take(number, native.constant(tuple(sets), "int32"), 0)

    def of_set(self, place: int, dtype: str) -> Step:
        if dtype not in self._steps:
            rows = scalars_of_sets(self.packed(dtype), self.by_set, native.unstack)
            self._steps[dtype] = [unpacked(row, self.names, self.updates) for row in rows]
        return self._steps[dtype][place if self.by_set else 0]
