"""The table benchmark: two embedding tables and a small dense head, trained through `fit`."""

import os
import threading

import numpy as np
import psutil
from harness import Contender, command_line, fit_in_turns, race, turn, verdict

BATCH = 4096
GIGABYTE = 1e9


def make_data(rows, steps):
    generator = np.random.default_rng(0)
    ids = [generator.integers(0, rows, steps * BATCH, dtype="int32") for _ in range(2)]
    return ids, generator.normal(size=(steps * BATCH, 1)).astype("float32")


def make_model(kind, rows, width, jit):
    import keras

    import talweg

    layer = keras.layers.Embedding if kind in ("keras", "stock") else talweg.layers.SparseEmbedding
    inputs = [keras.Input((), dtype="int32") for _ in range(2)]
    vectors = [layer(rows, width, trainable=kind != "frozen")(ids) for ids in inputs]
    hidden = keras.layers.Dense(64, activation="relu")(keras.layers.Concatenate()(vectors))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    optimizer = (
        keras.optimizers.Adam() if kind in ("keras", "frozen") else talweg.optimizers.LazyAdam()
    )
    if kind == "averaged":
        optimizer = talweg.optimizers.MovingAverage(optimizer)
    model.compile(optimizer, "mse", jit_compile=jit)
    return model


def run_sparse_adam(rows, width, steps):
    """The same model in a bare torch loop, with batches prepared beforehand."""
    import torch

    device = os.environ["KERAS_TORCH_DEVICE"]
    torch.set_default_device(device)
    tables = torch.nn.ModuleList(torch.nn.Embedding(rows, width, sparse=True) for _ in range(2))
    for table in tables:
        torch.nn.init.uniform_(table.weight, -0.05, 0.05)
    head = torch.nn.Sequential(
        torch.nn.Linear(2 * width, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    )
    optimizers = [torch.optim.SparseAdam(tables.parameters()), torch.optim.Adam(head.parameters())]
    (first, second), y = make_data(rows, steps)
    columns = (first.astype("int64"), second.astype("int64"), y)
    batches = list(
        zip(*(torch.from_numpy(c).to(device).split(BATCH) for c in columns), strict=True)
    )
    while True:
        with turn(steps):
            for *ids, target in batches:
                vectors = torch.cat([table(i) for table, i in zip(tables, ids, strict=True)], 1)
                torch.nn.functional.mse_loss(head(vectors), target).backward()
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()


def peak_memory_during(action):
    process, done, samples = psutil.Process(), threading.Event(), []

    def sample():
        while not done.wait(0.002):
            samples.append(process.memory_info().rss)

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        action()
    finally:
        done.set()
        sampler.join()
    return max(samples)


def measure(kind, rows=1_000_000, width=64, jit="auto", steps=200, memory=False):
    if kind == "sparse_adam":
        run_sparse_adam(rows, width, steps)
    model = make_model(kind, rows, width, jit)
    x, y = make_data(rows, steps)
    if memory:
        input()
        print(peak_memory_during(lambda: model.fit(x, y, BATCH, verbose=0)), flush=True)
    else:
        fit_in_turns(model, x, y, BATCH)


def report(backend, jit, rounds):
    def enter(kind, **arguments):
        return Contender(__file__, backend, kind=kind, jit=jit, **arguments)

    slow_steps = 2 if backend == "torch" else 10
    wide = {
        "Keras Adam": enter("keras", steps=slow_steps),
        "LazyAdam": enter("lazy"),
        "MovingAverage(LazyAdam)": enter("averaged"),
        "SparseAdam, bare torch": Contender(__file__, "torch", kind="sparse_adam"),
        "LazyAdam, stock layer": enter("stock", steps=5 * slow_steps),
        "tables frozen": enter("frozen"),
    }
    ms = race(wide, rounds)
    narrow = {f"LazyAdam, {n}M x 16": enter("lazy", rows=n * 10**6, width=16) for n in (1, 10)}
    ms |= race(narrow, rounds)
    sizes = {rows: enter("lazy", rows=rows, width=16, memory=True) for rows in (10**7, 1000)}
    large, small = race(sizes, rounds=0).values()
    weights_and_slots = 2 * 3 * 10_000_000 * 16 * 4

    print(f"\n{backend}, jit_compile={jit}")
    for name, value in ms.items():
        print(f"  {name:<52}{value:8.2f} ms a step")
    speed_up = 15 if backend == "tensorflow" and jit is True else 35
    verdict("Keras Adam / LazyAdam", ms["Keras Adam"] / ms["LazyAdam"], speed_up, at_least=True)
    verdict("LazyAdam / SparseAdam", ms["LazyAdam"] / ms["SparseAdam, bare torch"], 1.0)
    verdict("MovingAverage / LazyAdam", ms["MovingAverage(LazyAdam)"] / ms["LazyAdam"], 1.6)
    verdict("10M rows / 1M rows", ms["LazyAdam, 10M x 16"] / ms["LazyAdam, 1M x 16"], 1.3)
    verdict("GB beyond weights and slots", (large - small - weights_and_slots) / GIGABYTE, 0.3)


def main():
    arguments = command_line(__doc__, measure, rounds=5)
    for backend in arguments.backends:
        for jit in ("auto", True) if backend == "tensorflow" else ("auto",):
            report(backend, jit, arguments.rounds)


if __name__ == "__main__":
    main()
