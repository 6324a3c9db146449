"""What the benchmarks share: one fresh process a measurement, and a timer for `fit`."""

import json
import os
import platform
import subprocess
import sys
import time
from importlib.metadata import version

BACKENDS = ("jax", "tensorflow", "torch")


def in_fresh_process(script, backend, **arguments):
    """Run `script --measure JSON` on a back end, and return the JSON on its last line."""
    environment = {**os.environ, "KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
    command = [sys.executable, script, "--measure", json.dumps(arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{backend} {arguments} failed:\n{result.stderr}")
    return json.loads(result.stdout.splitlines()[-1])


def describe_machine():
    versions = ", ".join(f"{name} {version(name)}" for name in ("keras", "jax", "torch"))
    return f"{os.cpu_count()} cores, {platform.machine()}; {versions}"


def milliseconds_a_step(model, x, y, batch_size, epochs):
    """The best of `fit`'s epochs, after a first one that compiles and faults memory in.

    Other work on the machine only ever adds time, so the best is the steadiest figure.
    """
    import keras

    durations = []

    class Timer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            self.start = time.perf_counter()

        def on_epoch_end(self, epoch, logs=None):
            durations.append(time.perf_counter() - self.start)

    model.fit(
        x,
        y,
        batch_size=batch_size,
        epochs=epochs + 1,
        shuffle=False,
        verbose=0,
        callbacks=[Timer()],
    )
    return 1000 * min(durations[1:]) / (len(y) / batch_size)


def verdict(label, value, bound, at_least=False):
    met = value >= bound if at_least else value <= bound
    target = f"{'at least' if at_least else 'at most'} {bound}"
    print(f"  {label:<52}{value:8.2f}   {target:<14}{'met' if met else 'MISSED'}", flush=True)
