"""Two processes on the loopback interface: a step, its traffic, a save, the peak, and kills.

On JAX the tables are replicated or sharded by row, and on torch they are under DDP.
"""

import argparse
import hashlib
import json
import math
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from harness import DEVICES, describe_machine, verdict
from memory import resident, start_a_new_peak

WORKERS, BATCH, STEPS, WIDTH, TIMEOUT = 2, 4096, 40, 64, 5
SET_UPS = (("jax", "replicated"), ("jax", "sharded"), ("torch", "replicated"))
RANK = int(os.environ.get("RANK", 0))


def join(layout):
    if os.environ["KERAS_BACKEND"] == "torch":
        import torch.distributed

        torch.distributed.init_process_group("gloo")
        return
    import jax

    address = f"127.0.0.1:{os.environ['MASTER_PORT']}"
    jax.config.update("jax_cpu_collectives_implementation", "gloo")
    jax.distributed.initialize(
        address, WORKERS, RANK, coordinator_bind_address=address, shutdown_timeout_seconds=TIMEOUT
    )
    from keras import distribution

    layouts = distribution.LayoutMap(distribution.DeviceMesh((WORKERS,), ["all"]))
    if layout == "sharded":
        layouts[".*embeddings"] = ("all", None)
    parallel = distribution.ModelParallel(layout_map=layouts, batch_dim_name="all")
    parallel.auto_shard_dataset = False
    distribution.set_distribution(parallel)


def make_model(rows, tables=2, are_trained=True):
    """The wide model of `floor.py`."""
    import keras

    import talweg

    keras.utils.set_random_seed(0)
    ids = keras.Input((tables,), dtype="int32")
    vectors = [
        talweg.layers.SparseEmbedding(
            rows, WIDTH, talweg.initializers.InChunks("uniform"), trainable=are_trained
        )(ids[:, n])
        for n in range(tables)
    ]
    hidden = keras.layers.Dense(64, "relu")(keras.ops.concatenate(vectors, -1))
    model = keras.Model(ids, keras.layers.Dense(1)(hidden))
    model.compile(talweg.optimizers.LazyAdam(), "mse")
    return model


def make_data(rows, size, tables=2, seed=0):
    import numpy as np

    ids = np.random.default_rng(seed).integers(0, rows, (size, tables), dtype="int32")
    return ids, np.sin(ids[:, :1], dtype="float32")


def bytes_sent():
    line = next(x for x in Path("/proc/net/dev").read_text().splitlines() if "lo:" in x)
    return int(line.split()[9])


def steps(rounds, rows):
    """The contenders take turns. A figure spans an epoch's batches, without its save."""
    import keras

    import talweg

    class Meter(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            if batch in (4, STEPS - 1):
                float(logs["loss"])  # which waits for the step
                marks.append((1000 * time.perf_counter(), bytes_sent()))

    def plain(model, rows):
        own = make_data(rows, STEPS * BATCH // WORKERS, seed=RANK)
        options = {"shuffle": False, "verbose": 0, "callbacks": [Meter()]}
        return lambda _: model.fit(*own, BATCH // WORKERS, **options)

    def kept(epoch):
        options = {"batch_size": BATCH, "epochs": epoch + 1, "verbose": 0, "callbacks": [Meter()]}
        keeper.fit(small, *make_data(rows // 50, STEPS * BATCH), **options)

    small, keeper = make_model(rows // 50), talweg.callbacks.KeepCheckpoints("run", "loss")
    contenders = {
        "trained": plain(make_model(rows), rows),
        "frozen": plain(make_model(rows, are_trained=False), rows),
        "small": plain(make_model(rows // 50), rows // 50),
        "kept": kept,
    }
    turns = []
    for epoch in range(rounds + 1):
        turns.append({})
        for name, run in contenders.items():
            marks = []
            run(epoch)
            turns[-1][name] = [(b - a) / (STEPS - 5) for a, b in zip(*marks, strict=True)]
    return turns[1:]


def saves(rows):
    """A start trains one more epoch, or two if it is the first."""
    import keras

    import talweg

    keras.saving.serialize_keras_object(keras.layers.Identity())  # which imports much
    keeper = talweg.callbacks.KeepCheckpoints("run", "loss", keep_best=0, incremental=True)
    before, marks, done = start_a_new_peak(), [], 2 * bool(keeper.saver.latest())
    model = make_model(rows, tables=1)
    clock = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: marks.append(time.time()),
        on_epoch_end=lambda *_: marks.append(time.time()),
        on_train_end=lambda *_: marks.append(time.time()),
    )
    options = {"batch_size": BATCH, "epochs": 2 + bool(done), "verbose": 0, "callbacks": [clock]}
    keeper.fit(model, *make_data(rows, STEPS * BATCH, tables=1), **options)
    share = sum(4 * math.prod(v.shape) for v in model.weights + model.optimizer.variables) / WORKERS
    seconds = [end - start for start, end in zip(marks[1::2], marks[2::2], strict=True)]
    return {"peak": resident("VmHWM") - before, "share": share, "seconds": seconds}


def until_killed(epochs):
    """Nearly all of its time goes into saving. It prints each step that is confirmed."""
    import keras
    import numpy as np

    import talweg

    def confirm(batch, logs):
        print(json.dumps([each.step for each in keeper.saver.latest()]), flush=True)

    keeper = talweg.callbacks.KeepCheckpoints(
        "run", "loss", "min", 1, save_freq=1, incremental=True
    )
    model, listed = make_model(2000), [keras.callbacks.LambdaCallback(on_train_batch_begin=confirm)]
    keeper.fit(
        model, *make_data(2000, 640), batch_size=64, epochs=epochs, verbose=0, callbacks=listed
    )
    held = (getattr(weight.value, "addressable_shards", None) or weight for weight in model.weights)
    own = [np.asarray(x[0].data if isinstance(x, list) else x.numpy()) for x in held]
    return hashlib.sha256(b"".join(x.tobytes() for x in own)).hexdigest()


def start(backend, layout, folder, function, **arguments):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    threads = max(os.cpu_count() // WORKERS, 1)
    variables = os.environ | DEVICES["cpu"] | {"KERAS_BACKEND": backend, "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(WORKERS)}
    variables |= dict.fromkeys(("OMP_NUM_THREADS", "TALWEG_NUM_THREADS"), str(threads))
    job = json.dumps([layout, function.__name__, arguments])
    workers = []
    for rank in range(WORKERS):
        with Path(folder, f"errors-{rank}").open("w") as errors:
            options = {"cwd": folder, "stdout": subprocess.PIPE, "stderr": errors, "text": True}
            command = [sys.executable, Path(__file__).resolve(), "--job", job]
            workers.append(
                subprocess.Popen(command, env=variables | {"RANK": str(rank)}, **options)
            )
    return workers


def results(backend, layout, folder, function, **arguments):
    workers = start(backend, layout, folder, function, **arguments)
    outputs = [worker.communicate()[0] for worker in workers]
    for rank, worker in enumerate(workers):
        if worker.returncode:
            sys.exit(Path(folder, f"errors-{rank}").read_text())
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def report_steps(backend, layout, rounds, rows):
    with tempfile.TemporaryDirectory() as folder:
        turns = results(backend, layout, folder, steps, rounds=rounds, rows=rows)[0]

    def median(name, figure):
        return statistics.median(turn[name][figure] for turn in turns)

    def ratio(above, below):
        return statistics.median(turn[above][0] / turn[below][0] for turn in turns)

    print(f"{backend}, {layout}: {median('trained', 0):.1f} ms a step")
    verdict("a step / that with frozen tables", ratio("trained", "frozen"), 1.4)
    print(f"  KeepCheckpoints.fit / plain fit, with small tables: {ratio('kept', 'small'):.2f}")
    traffic = ", ".join(f"{name} {median(name, 1) / 1e6:.2f}" for name in turns[0])
    print(f"  MB sent in a step: {traffic}")


def report_saves(rows):
    figures = {}
    for size in (rows // 100, rows):
        with tempfile.TemporaryDirectory() as folder:
            figures[size] = [results("jax", "sharded", folder, saves, rows=size) for _ in range(2)]
    (tiny, large), share = figures.values(), figures[rows][0][0]["share"]
    whole, delta = large[0][0]["seconds"]
    print(
        f"A share of {share / 1e9:.2f} GB is saved in {whole:.1f} s, and a delta in {delta:.1f} s"
    )
    for name, of_tiny, of_large in zip(("fit", "resume"), tiny, large, strict=True):
        peak = max(b["peak"] - a["peak"] for a, b in zip(of_tiny, of_large, strict=True))
        verdict(f"peak of {name} / share", peak / (share - of_tiny[0]["share"]), 1.3)


def confirmed_steps(lines):
    return (step for line in lines if line[1:2].isdigit() for step in json.loads(line))


def kill_once(workers, chance):
    """The first and the last confirmed step, and the seconds until the other worker had ended."""
    confirmed = confirmed_steps(workers[0].stdout)
    first, second = next(confirmed), next(confirmed)  # by when the step has been compiled
    time.sleep(chance.uniform(0, 0.3))
    victim, killed_at = workers[chance.randrange(WORKERS)], time.time()
    victim.kill()
    last = max(confirmed, default=second)
    if not all(worker.wait(timeout=300) for worker in workers):
        sys.exit("A worker has ended without an error.")
    return first, last, time.time() - killed_at


def report_kills(backend, layout, kills):
    chance, confirmed, lost, waits = random.Random(0), 0, 0, []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as other:
        for _ in range(kills):
            workers = start(backend, layout, folder, until_killed, epochs=10**6)
            first, last, wait = kill_once(workers, chance)
            lost, confirmed, waits = lost + (first < confirmed), last, [*waits, wait]
        epochs = confirmed // 10 + 2
        ends = [results(backend, layout, f, until_killed, epochs=epochs) for f in (folder, other)]
        listed = json.loads(Path(folder, "run", "talweg-index.json").read_text())["files"]
        left = set(os.listdir(Path(folder, "run"))) - {*listed, "talweg-index.json", ".talweg-lock"}
    print(
        f"{backend}, {layout}: {kills} kills in {confirmed} saves, {lost} losses, {len(left)} "
        f"files left over; the other worker ended within {max(waits):.1f} s; the weights are "
        f"{'those' if ends[0] == ends[1] else 'NOT those'} of an unbroken run"
    )
    if lost or left or ends[0] != ends[1]:
        sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=(parts := ["steps", "saves", "kills"]))
    parser.add_argument("--backends", nargs="+", choices=["jax", "torch"], default=["jax", "torch"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--job", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        layout, function, arguments = options.job
        join(layout)
        print(json.dumps(globals()[function](**arguments)), flush=True)
        sys.exit()
    print(describe_machine())
    parts, set_ups = options.parts or parts, [x for x in SET_UPS if x[0] in options.backends]
    for backend, layout in set_ups if "steps" in parts else ():
        report_steps(backend, layout, options.rounds, options.rows)
    if "saves" in parts and "jax" in options.backends:
        report_saves(6 * options.rows)
    for backend, layout in dict(set_ups).items() if "kills" in parts else ():
        report_kills(backend, layout, options.kills)
