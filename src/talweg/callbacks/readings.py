"""Reading an optimizer after each step of `fit`, without making that step wait."""

import math
import threading
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import keras
import numpy as np

from talweg.backend import Tensor, Variable, native
from talweg.wrappers.loss_scale import LossScaleOptimizer
from talweg.wrappers.monitored import Monitored, Record
from talweg.wrappers.nesting import find, find_all, unwrapped
from talweg.wrappers.skip_non_finite import SkipNonFinite


class ScalerState(NamedTuple):
    """Of Keras's loss scaler, which does not count the steps that it skips."""

    scale: float
    calm_steps: int
    calls: int
    skips: int


class Gauges:
    """Knows which of an optimizer's variables have something to log."""

    def __init__(self, optimizer: Any) -> None:
        found = [each for each in unwrapped(optimizer) if isinstance(each, Monitored)]
        if not found:
            raise ValueError(
                "LogOptimizer logs what `talweg.optimizers.Monitored` records. Compile with "
                "`Monitored(optimizer)`: inside a loss scaler, and around the whole of a "
                f"`Partition`. Received: optimizer={optimizer!r}"
            )
        self.monitored, self._optimizer = found[0], optimizer
        self.scaler = find(optimizer, keras.optimizers.LossScaleOptimizer)
        self.hides_skips = bool(self.scaler and not isinstance(self.scaler, LossScaleOptimizer))

    @cached_property
    def variables(self) -> dict[str, Variable]:
        """Call it after the build."""
        variables = {"record": self.monitored._record}
        for place, skipper in enumerate(find_all(self._optimizer, SkipNonFinite)):
            variables[f"skipped {place}"] = skipper.skipped
        if self.scaler:
            variables["scale"] = self.scaler.dynamic_scale
            if self.hides_skips:
                variables["calm_steps"] = self.scaler.step_counter
                variables["calls"] = self.monitored._stage.call_counter()
            else:
                variables["scaler_skips"] = self.monitored._scaler_skips
        return variables

    @cached_property
    def _places(self) -> dict[int, int]:
        return {id(variable): place for place, variable in enumerate(self._optimizer.variables)}

    def _copies(self, state: Sequence[Tensor] | None) -> dict[str, Tensor]:
        """The next step overwrites the originals. `state` is the optimizer's in JAX's `fit`."""
        return {
            name: native.copy(native.read(v) if state is None else state[self._places[id(v)]])
            for name, v in self.variables.items()
        }

    def start(self, state: Sequence[Tensor] | None, hidden_skips: int) -> ScalerState | None:
        """What the first reading of an epoch is compared with."""
        if not (self.scaler and self.hides_skips):
            return None
        if not self.scaler.built:
            calls = int(self.monitored._stage.call_counter().numpy())
            return ScalerState(self.scaler.initial_scale, 0, calls, hidden_skips)
        return _scaler_state(_fetched(self._copies(state)), hidden_skips)

    def read(self, state: Sequence[Tensor] | None, before: Any, steps: int) -> "Reading":
        return Reading(self, self._copies(state), before if self.hides_skips else None, steps)


class Reading:
    """The state after one execution. It stays on the device until some thread asks for a number.

    Args:
        before: Under Keras's loss scaler, the reading before this one, or else the epoch's start.
        steps: The most steps that the execution may have had.
    """

    def __init__(
        self,
        gauges: Gauges,
        tensors: dict[str, Tensor],
        before: "Reading | ScalerState | None",
        steps: int,
    ) -> None:
        self._gauges, self._tensors, self._before, self._steps = gauges, tensors, before, steps
        self._factor = gauges.monitored.loss_scale_factor
        self._lock = threading.Lock()
        self._numbers: dict[str, Any] = {}
        self._hidden_skips = 0

    def __getstate__(self) -> dict[str, Any]:
        self._fetch()
        return vars(self) | {"_lock": None, "_tensors": dict.fromkeys(self._tensors)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock())

    def _fetch(self) -> dict[str, Any]:
        with self._lock:
            if not self._numbers:
                numbers, before = _fetched(self._tensors), self._before
                if isinstance(before, Reading):
                    before = _scaler_state(before._fetch(), before._hidden_skips)
                if before is not None:
                    self._hidden_skips = before.skips + self._skips_since(before, numbers)
                self._numbers, self._before = numbers, None
        return self._numbers

    def _skips_since(self, before: ScalerState, numbers: dict[str, Any]) -> int:
        """A skipped step does not reach the optimizer's clock, and it halves the scale.

        The clock alone cannot tell skipped steps from those that an epoch's last execution lacks.
        """
        now, scaler = _scaler_state(numbers, 0), self._gauges.scaler
        taken = now.calls - before.calls
        if not (scaler and 0 < now.scale < math.inf and 0 < before.scale < math.inf):
            return self._steps - taken
        doublings = (before.calm_steps + taken) // scaler.dynamic_growth_steps
        halvings = doublings - round(math.log2(now.scale / before.scale))
        return int(max(0, min(self._steps - taken, halvings)))

    def hidden_skips(self) -> int:
        self._fetch()
        return self._hidden_skips

    def record(self) -> Record:
        return Record(*self._fetch()["record"])

    def values(self) -> dict[str, float]:
        return self._values_from(self._fetch())

    def _values_from(self, numbers: dict[str, Any]) -> dict[str, float]:
        values = self._gauges.monitored._named(Record(*numbers["record"]))
        if "scale" in numbers or self._factor:
            values["loss_scale"] = float(numbers.get("scale", 1) * (self._factor or 1))
        # Parts that skip for themselves mostly skip the same batches.
        skipped = [count for name, count in numbers.items() if name.startswith("skipped")]
        if skipped or "scale" in numbers:
            by_scaler = numbers.get("scaler_skips", self._hidden_skips)
            values["skipped_steps"] = float(max(skipped, default=0) + by_scaler)
        return values

    def entries(self) -> dict[str, "Entry"]:
        blank = dict.fromkeys(self._tensors, 0) | {"record": [0] * len(Record._fields)}
        return {name: Entry(self, name) for name in self._values_from(blank)}


class Entry:
    """Stands in the logs as a tensor would. Keras makes it a float for the callbacks."""

    def __init__(self, reading: Reading, name: str) -> None:
        self._reading, self._name = reading, name

    def __float__(self) -> float:
        return self._reading.values()[self._name]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray[Any, Any]:
        return np.array(float(self), dtype)


def _fetched(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {name: keras.ops.convert_to_numpy(x).tolist() for name, x in tensors.items()}


def _scaler_state(numbers: dict[str, Any], skips: int) -> ScalerState:
    return ScalerState(numbers["scale"], numbers["calm_steps"], numbers["calls"], skips)
