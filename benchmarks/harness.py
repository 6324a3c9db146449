"""What the benchmarks share: contenders in processes of their own, taking turns."""

import argparse
import contextlib
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version

BACKENDS = ("jax", "tensorflow", "torch")
DEVICES = {
    "cpu": {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu", "KERAS_TORCH_DEVICE": "cpu"},
    # Several contenders share the card.
    "gpu": {
        "JAX_PLATFORMS": "cuda",
        "KERAS_TORCH_DEVICE": "cuda",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    },
}


class Contender:
    """A process that runs `script --measure JSON`, and answers each turn with one figure."""

    def __init__(self, script, backend, **arguments):
        self.label = f"{backend} {arguments}"
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115 (lives as long as the process)
        self.process = subprocess.Popen(
            [sys.executable, script, "--measure", json.dumps(arguments)],
            env={**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.errors,
            text=True,
        )

    def take_turn(self):
        print(file=self.process.stdin, flush=True)
        answer = self.process.stdout.readline()
        if not answer:
            self.errors.seek(0)
            sys.exit(f"{self.label} failed:\n{self.errors.read()}")
        return float(answer)

    def close(self):
        self.process.kill()
        self.process.wait()


def race_in_rounds(contenders, rounds):
    """Each round's figures, after a round that compiles and faults memory in.

    They take turns, so that a slow spell of the machine falls on all of them alike.
    """
    try:
        turns = [{k: c.take_turn() for k, c in contenders.items()} for _ in range(rounds + 1)]
    finally:
        for contender in contenders.values():
            contender.close()
    return turns[1:] or turns


def race(contenders, rounds):
    """Each contender's median."""
    turns = race_in_rounds(contenders, rounds)
    return {name: statistics.median(turn[name] for turn in turns) for name in contenders}


def ratio(turns, above, below):
    """The median of each round's own ratio."""
    return statistics.median(turn[above] / turn[below] for turn in turns)


@contextlib.contextmanager
def turn(steps, then=lambda: None):
    """In a contender: wait for the turn, then report the milliseconds a step of the block."""
    input()
    with reporting(steps, then):
        yield


@contextlib.contextmanager
def reporting(steps, then=lambda: None):
    start = time.perf_counter()
    yield
    if (
        os.environ.get("KERAS_BACKEND") == "torch"
        and os.environ.get("KERAS_TORCH_DEVICE") == "cuda"
    ):
        sys.modules["torch"].cuda.synchronize()
    seconds = time.perf_counter() - start
    then()  # untimed, and over before the next contender starts
    print(1000 * seconds / steps, flush=True)


def fit_in_turns(model, x, y, batch_size, callbacks=()):
    """In a contender: one epoch of one long `fit` a turn, timed from its first batch.

    Before that batch, Keras drops the last epoch's iterator. tf.data may then wait, for up to a
    minute, for its tuning thread, which has slept ever longer during the others' turns.
    """
    import keras

    class Turns(keras.callbacks.Callback):
        scope = contextlib.ExitStack()

        def on_epoch_begin(self, epoch, logs=None):
            input()

        def on_train_batch_begin(self, batch, logs=None):
            if batch == 0:
                self.scope.enter_context(reporting(len(y) / batch_size))

        def on_epoch_end(self, epoch, logs=None):
            self.scope.close()

    listed = [*callbacks, Turns()]
    model.fit(x, y, batch_size, epochs=10**6, shuffle=False, verbose=0, callbacks=listed)


def describe_machine():
    versions = ", ".join(f"{name} {version(name)}" for name in ("keras", "jax", "torch"))
    return f"{os.cpu_count()} cores, {platform.machine()}; {versions}"


def verdict(label, value, bound, at_least=False):
    met = value >= bound if at_least else value <= bound
    target = f"{'at least' if at_least else 'at most'} {bound}"
    print(f"  {label:<52}{value:8.2f}   {target:<14}{'met' if met else 'MISSED'}", flush=True)


def command_line(description, measure, rounds, add_arguments=lambda parser: None):
    """The parent's arguments. In a contender it runs `measure` instead, and exits."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--rounds", type=int, default=rounds, help="turns for each median")
    parser.add_argument("--device", choices=DEVICES, default="cpu")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    add_arguments(parser)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(**arguments.measure)
        sys.exit()
    os.environ |= DEVICES[arguments.device]
    print(f"{arguments.device}; {describe_machine()}")
    return arguments
