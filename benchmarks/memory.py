"""The peak memory of each phase of a run, as a multiple of its state, and the time of its epochs.

One table of width 32 has 20,000 rows in use. Six epochs of 90 steps go through
`KeepCheckpoints.fit`, with deltas and validation, and the run is killed in the seventh. Each phase
has a process of its own. A peak is what the process holds beyond its imports, less what the same
phase takes with a tiny table.
"""

import argparse
import itertools
import json
import math
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import BACKENDS, describe_machine, verdict

WIDTH, IN_USE, BATCH, STEPS, EPOCHS, SMALL = 32, 20_000, 4096, 90, 6, 100_000
PHASES = ("fit", "resume", "warm_start", "export", "restore")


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


def train(model, keeper, kind, rows, on_epoch_begin):
    import keras
    import numpy as np

    import talweg

    generator = np.random.default_rng(0)
    ids = generator.choice(generator.choice(rows, IN_USE), STEPS * BATCH).astype("int32")
    targets = np.sin(ids, dtype="float32")
    clock = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: on_epoch_begin(epoch))
    callbacks = [clock, *([talweg.callbacks.UseAverages()] if kind == "averaged" else [])]
    arguments = {"batch_size": BATCH, "epochs": EPOCHS + 1, "callbacks": callbacks, "verbose": 0}
    keeper.fit(model, ids, targets, validation_data=(ids[:BATCH], targets[:BATCH]), **arguments)


def resident(field):
    status = Path("/proc/self/status").read_text()
    return 1024 * int(status.partition(f"{field}:")[2].split()[0])


def start_a_new_peak():
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def measure(phase, kind, rows, folder):
    import keras

    import talweg
    from talweg import cli

    if phase != "export":  # for its first config, Keras imports TensorFlow if it finds that
        keras.saving.serialize_keras_object(keras.layers.Identity())
    keeper = talweg.callbacks.KeepCheckpoints(folder, keep_best=1, incremental=True)
    saver, before, starts, figures = keeper.saver, start_a_new_peak(), [], {}

    def note_peak(name):
        figures[name] = resident("VmHWM") - before

    def time_and_die(epoch):
        starts.append(time.time())
        if epoch == EPOCHS:
            note_peak(phase)
            print(json.dumps(figures | {"starts": starts}), flush=True)
            signal.raise_signal(signal.SIGKILL)

    if phase == "export":
        saver.export(saver.latest()[0], Path(folder, "exported.keras"))
        Path(folder, "exported.keras").unlink()
        if cli.main(["checkpoints", folder, "--verify"]):
            sys.exit("A checkpoint is damaged.")
    else:
        model = make_model(kind, rows + rows // 10 if phase == "warm_start" else rows)
        variables = *model.weights, *model.optimizer.variables
        figures["state"] = sum(
            math.prod(v.shape) * (8 if "64" in v.dtype else 4) for v in variables
        )
    if phase in ("fit", "resume"):
        train(model, keeper, kind, rows, time_and_die if phase == "fit" else starts.append)
    elif phase == "warm_start":
        saver.warm_start(model, saver.latest()[0])
    elif phase == "restore":
        saver.restore(model, saver.latest()[0])
    note_peak(phase)
    if phase == "restore":
        held = start_a_new_peak()
        saver.save_latest(model, 100)
        figures["first save"] = resident("VmHWM") - held
        start_a_new_peak()
        saver.average(model, [*saver.best(), *saver.latest()])
        note_peak("average")
    print(json.dumps(figures))


def run_phases(backend, kind, rows, phases):
    with tempfile.TemporaryDirectory() as folder:
        for phase in phases:
            command = [
                sys.executable,
                __file__,
                "--measure",
                json.dumps([phase, kind, rows, folder]),
            ]
            variables = os.environ | {"KERAS_BACKEND": backend, "TF_CPP_MIN_LOG_LEVEL": "3"}
            done = subprocess.run(command, env=variables, capture_output=True, text=True)
            if done.returncode != (-signal.SIGKILL if phase == "fit" else 0) or not done.stdout:
                sys.exit(f"{phase} on {backend} failed:\n{done.stderr}")
            yield phase, json.loads(done.stdout.splitlines()[-1])


def report(backend, kind, sizes, phases):
    small = dict(run_phases(backend, kind, SMALL, phases))
    for rows in sizes:
        print(f"\n{backend}, {kind}, {rows:,} rows")
        for phase, own in run_phases(backend, kind, rows, phases):
            for name in own.keys() - {"state", "starts"}:
                if name in ("export", "first save"):
                    verdict(f"{name}, MB more", own[name] / 1e6, 300)
                else:
                    peak = own[name] - small[phase][name] + small[phase]["state"]
                    title = f"{name}: {own[name] / 1e9:.2f} GB, peak / state"
                    verdict(title, peak / own["state"], 1.3)
            if phase == "fit":
                ours, base = later_epoch(own["starts"]), later_epoch(small[phase]["starts"])
                verdict(f"a later epoch: {ours:.2f} s, / that of {SMALL:,} rows", ours / base, 2)


def later_epoch(starts):
    """The seconds of one, with its validation and its save."""
    return statistics.median(end - start for start, end in itertools.pairwise(starts[2:]))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    kinds = ["averaged", "row-wise"]
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--kinds", nargs="+", choices=kinds, default=kinds)
    parser.add_argument("--rows", nargs="+", type=int, default=[4_000_000])
    parser.add_argument("--only-fit", action="store_true", help="which gives the epochs' times")
    parser.add_argument("--measure", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(*arguments.measure)
        return
    print(describe_machine())
    for backend in arguments.backends:
        for kind in arguments.kinds:
            report(backend, kind, arguments.rows, PHASES[:1] if arguments.only_fit else PHASES)


if __name__ == "__main__":
    main()
