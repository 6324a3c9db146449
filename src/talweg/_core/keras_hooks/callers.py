"""Looking up the call stack, for what Keras tells neither a callback nor an optimizer."""

import inspect
from collections.abc import Callable, Iterator
from itertools import pairwise
from types import FrameType
from typing import Any

import keras

_KERAS_AND_TALWEG = ("keras", "talweg")


def _frames() -> Iterator[FrameType]:
    """Innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_method(frame: FrameType, cls: type, *names: str) -> bool:
    return frame.f_code.co_name in names and isinstance(frame.f_locals.get("self"), cls)


def caller(cls: type, *methods: str) -> Any:
    """The innermost instance of `cls` in one of whose methods the caller is, or None."""
    return next((f.f_locals["self"] for f in _frames() if _is_method(f, cls, *methods)), None)


def is_exporting_to_openvino() -> bool:
    return any(frame.f_code.co_name == "export_openvino" for frame in _frames())


class RunningFit:
    """The local variables of a `fit`. A model's own `fit` need not have those of Keras's."""

    def __init__(self, frame: FrameType) -> None:
        self._locals, self._is_of_keras = dict(frame.f_locals), _package_of(frame) == "keras"
        self._names = (*frame.f_code.co_varnames, *frame.f_code.co_cellvars)
        self.model = self._locals["self"]

    def _local(self, name: str, default: Any = None) -> Any:
        if self._is_of_keras and name not in self._names:
            raise NotImplementedError(
                f"talweg does not know Keras {keras.version()}, whose `fit` has no `{name}`."
            )
        return self._locals.get(name, default)

    @property
    def steps_per_epoch(self) -> Any:
        return self._local("steps_per_epoch")

    @property
    def validation_freq(self) -> Any:
        return self._local("validation_freq", 1)

    @property
    def batches_in_data(self) -> int | None:
        """The batches in one pass over the data, if that is known."""
        iterator = self._local("epoch_iterator")
        return None if iterator is None else iterator.data_adapter.num_batches

    @property
    def is_validating(self) -> bool:
        """Whether `fit` itself has called `evaluate`, and not a callback of its."""
        frame = next((f for f in _frames() if _is_method(f, keras.Model, "evaluate")), None)
        return bool(frame and frame.f_locals.get("use_cached_eval_dataset"))

    def expect_batches(self, count: int) -> None:
        """In the next epoch. Keras would take a first epoch that is cut short for a whole one."""
        if (iterator := self._local("epoch_iterator")) is not None:
            iterator._num_batches = count

    def read_generator_by(self, start: Callable[[], Iterator[Any]]) -> None:
        """Keras would begin each epoch with the two batches that it has peeked at."""
        if (iterator := self._local("epoch_iterator")) is not None:
            iterator.data_adapter.generator = start

    @property
    def jax_state(self) -> Any:
        """The values that JAX's `fit` has taken out of the variables, if it has."""
        return self._local("state") if keras.backend.backend() == "jax" else None


def running_fits() -> Iterator[RunningFit]:
    """Those that the caller is inside, innermost first."""
    return (RunningFit(frame) for frame in _frames() if _is_method(frame, keras.Model, "fit"))


def running_fit(model: Any) -> RunningFit | None:
    return next((fit for fit in running_fits() if fit.model is model), None)


def model_being_traced() -> Any:
    """The model whose `train_step` JAX is tracing for Keras, or None.

    It is None too if JAX has been handed a function that may outlive the step, and so might keep
    its trace. Those that Keras and talweg define on the spot do not.
    """
    frames = (frame for frame in _frames() if _package_of(frame) != "contextlib")
    is_past_step = False
    for frame, outer in pairwise(frames):
        package = _package_of(frame)
        if _is_method(frame, keras.Model, "train_step"):
            is_past_step = True
        elif _is_method(frame, keras.Model, "fit", "train_on_batch"):
            return frame.f_locals["self"] if is_past_step else None
        elif package != "jax":
            is_known, is_handed_to_jax = package in _KERAS_AND_TALWEG, _package_of(outer) == "jax"
            is_made_on_the_spot = is_known and "<locals>" in frame.f_code.co_qualname
            if (is_handed_to_jax and not is_made_on_the_spot) or (is_past_step and not is_known):
                return None
    return None
