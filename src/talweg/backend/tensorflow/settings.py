"""Getting changed settings into TensorFlow's graphs; see `protocol.CompiledSettings`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import wraps
from typing import Any

import tensorflow as tf

from talweg.backend.protocol import Tensor


class Settings:
    """A graph asks for the numbers each time it is called.

    Nothing outside a `tf.function` can make it trace anew. So after any other change, the same
    question is where an outdated graph is stopped, before it has written anything.
    """

    def __init__(self) -> None:
        self._numbers: dict[str, float] = {}
        self._changes: list[str] = []

    def note_use(self) -> None:
        seen = len(self._changes)

        def check() -> bool:
            if changes := self._changes[seen:]:
                raise ValueError(
                    f"TensorFlow traced this training step before {changes[-1]} was set, and "
                    "would go on with the old value. Call `model.compile` again with the same "
                    "optimizer, which keeps its state, or make a new `tf.function`."
                )
            return True

        if not tf.executing_eagerly():
            _asked_at_each_call(check, "bool", key=(id(self), seen))

    def number(self, name: str, value: float, dtype: str) -> Tensor:
        if tf.executing_eagerly():
            return tf.constant(value, dtype)
        self._numbers[name] = value
        return _asked_at_each_call(lambda: self._numbers[name], dtype, key=(id(self), name, dtype))

    def change(self, name: str, value: Any) -> None:
        if name in self._numbers and isinstance(value, int | float):
            self._numbers[name] = float(value)
        else:
            self._changes.append(f"`{name}={value!r}`")


def _asked_at_each_call(answer: Callable[[], Any], dtype: str, key: Any) -> Tensor:
    with _outside_control_flow() as graph:
        if not graph.building_function:
            return tf.constant(answer(), dtype)
        captures = graph.function_captures
        if key in captures.by_ref_internal:
            return captures.by_ref_internal[key]
        with tf.init_scope():
            default = tf.constant(answer(), dtype)  # for an exported graph
        placeholder = graph.capture_call_time_value(
            lambda: tf.constant(answer(), dtype), tf.TensorSpec((), dtype), key, default
        )
    ask = captures.by_ref_external[key]

    # A function that calls this one asks in its turn, and under `steps_per_execution` in a loop.
    @wraps(ask)
    def ask_from_anywhere() -> Any:
        with nullcontext() if tf.executing_eagerly() else _outside_control_flow():
            return ask()

    captures.by_ref_external[key] = ask_from_anywhere
    return placeholder


@contextmanager
def _outside_control_flow() -> Iterator[Any]:
    """The bodies of loops and conditionals cannot ask for themselves."""
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    with graph.as_default(), tf.control_dependencies(None):
        yield graph
