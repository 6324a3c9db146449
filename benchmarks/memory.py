"""The peak memory of each phase of a run, as a multiple of its state, and the time of its epochs.

One table of width 32 has 20,000 rows in use. Six epochs of 90 steps go through
`KeepCheckpoints.fit`, with deltas and validation. Each phase has a process of its own. A peak is
what the process holds beyond its imports, less what the same phase takes with a tiny table.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BACKENDS, describe_machine, verdict

WIDTH, IN_USE, BATCH, STEPS, EPOCHS, SMALL = 32, 20_000, 4096, 90, 6, 100_000
PHASES = ("fit", "resume", "warm_start", "export")


def make_model(kind, rows):
    import keras

    from talweg import initializers, optimizers

    ids = keras.Input((), dtype="int32")
    table = keras.layers.Embedding(rows, WIDTH, initializers.InChunks("uniform"), name="items")
    model = keras.Model(ids, keras.layers.Dense(1)(table(ids)))
    if kind == "averaged":
        model.compile(optimizers.MovingAverage(optimizers.LazyAdam()), "mse")
    else:
        model.compile(optimizers.Adagrad(0.1, 0, lazy=True, rowwise=True), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, keeper, kind, rows, epochs):
    """Returns the seconds of each epoch, with its validation and its save."""
    import keras
    import numpy as np

    import talweg

    generator, times = np.random.default_rng(0), []
    ids = generator.choice(generator.choice(rows, IN_USE), STEPS * BATCH).astype("int32")
    targets = np.sin(ids, dtype="float32")
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: times.append(time.time()))
    callbacks = [clock, *([talweg.callbacks.UseAverages()] if kind == "averaged" else [])]
    arguments = {"batch_size": BATCH, "epochs": epochs, "callbacks": callbacks, "verbose": 0}
    keeper.fit(model, ids, targets, validation_data=(ids[:BATCH], targets[:BATCH]), **arguments)
    return np.diff(times).tolist()


def resident(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def measure(phase, kind, rows, folder):
    import talweg

    keeper = talweg.callbacks.KeepCheckpoints(folder, keep_best=1, incremental=True)
    before, seconds, state = resident("VmRSS"), [], 0
    if phase == "export":
        keeper.saver.export(keeper.saver.latest()[0], Path(folder, "exported.keras"))
        Path(folder, "exported.keras").unlink()
    else:
        model = make_model(kind, rows + rows // 10 if phase == "warm_start" else rows)
        variables = *model.weights, *model.optimizer.variables
        state = sum(math.prod(v.shape) * (8 if "64" in v.dtype else 4) for v in variables)
        if phase == "warm_start":
            keeper.saver.warm_start(model, keeper.saver.latest()[0])
        else:
            seconds = train(model, keeper, kind, rows, EPOCHS + (phase == "resume"))
    print(json.dumps({"peak": resident("VmHWM") - before, "state": state, "seconds": seconds}))


def run_phases(backend, kind, rows):
    with tempfile.TemporaryDirectory() as folder:
        for phase in PHASES:
            command = [
                sys.executable,
                __file__,
                "--measure",
                json.dumps([phase, kind, rows, folder]),
            ]
            variables = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode:
                sys.exit(f"{phase} on {backend} failed:\n{done.stderr}")
            yield phase, json.loads(done.stdout.splitlines()[-1])


def report(backend, kind, sizes):
    small = dict(run_phases(backend, kind, SMALL))
    for rows in sizes:
        print(f"\n{backend}, {kind}, {rows:,} rows")
        for phase, own in run_phases(backend, kind, rows):
            more = own["peak"] - small[phase]["peak"]
            if phase == "export":
                verdict("export, MB beyond the imports", own["peak"] / 1e6, 300)
            else:
                share = (more + small[phase]["state"]) / own["state"]
                verdict(f"{phase}: {own['peak'] / 1e9:.2f} GB, peak / state", share, 1.3)
            if phase == "fit":
                ours, base = (statistics.median(x["seconds"][2:]) for x in (own, small[phase]))
                verdict(f"a later epoch: {ours:.2f} s, / that of {SMALL:,} rows", ours / base, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["averaged", "row-wise"]
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rows", nargs="+", type=int, default=[4_000_000])
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    print(describe_machine())
    for backend in arguments.backends:
        for kind in arguments.kinds:
            report(backend, kind, arguments.rows)


if __name__ == "__main__":
    main()
