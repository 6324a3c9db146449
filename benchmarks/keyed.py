"""What a keyed table costs beside a plain one, in `fit`, while it admits and evicts keys.

In each step, a twentieth of the ids are new, and the others lie evenly among the newest that fill
three fifths of the capacity. The plain table gets the same ids, modulo its rows.
"""

import itertools
import statistics
import time

import numpy as np
from floor import move_to_huge_pages
from harness import Contender, command_line, race_in_rounds, ratio, turn, verdict
from tables import BATCH

WIDTH, STEPS, NEW_A_STEP = 64, 100, BATCH // 20


def epochs_of_ids(capacity):
    random, live = np.random.default_rng(0), capacity * 3 // 5
    for epoch in itertools.count():
        newest = live + (epoch * STEPS + np.arange(STEPS)[:, None]) * NEW_A_STEP
        ids = newest - 1 - random.integers(0, live, (STEPS, BATCH))
        ids[:, :NEW_A_STEP] = newest + np.arange(NEW_A_STEP)
        yield ids.ravel()


def make_model(kind, capacity):
    import keras

    import talweg

    initializer = talweg.initializers.InChunks("uniform")
    if kind == "plain":
        table = keras.layers.Embedding(capacity, WIDTH, initializer)
    else:
        table = talweg.layers.KeyedEmbedding(capacity, WIDTH, embeddings_initializer=initializer)
    inputs = keras.Input(() if kind == "plain" else (2,), dtype="int32")
    hidden = keras.layers.Dense(64, activation="relu")(table(inputs))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    model.compile(talweg.optimizers.Adagrad(0.01, 0, lazy=True, rowwise=True), "mse")
    return model, table


def run_keras(kind, capacity):
    import keras

    import talweg
    from talweg.keyed.directory import Directory

    if kind == "no kernel":
        Directory.why_no_kernel = lambda self: "the benchmark says so"
    model, table = make_model(kind, capacity)
    as_input = (lambda ids: (ids % capacity).astype("int32")) if kind == "plain" else talweg.keys
    y = np.random.default_rng(0).normal(size=(STEPS * BATCH, 1)).astype("float32")
    if kind != "no kernel":  # else it would take minutes
        filling = np.arange(capacity * 3 // 5)
        targets = np.resize(y, (len(filling), 1))
        model.fit(as_input(filling), targets, 8 * BATCH, shuffle=False, verbose=0)
        move_to_huge_pages(model, as_input(np.resize(filling, len(y))), y)
    for ids in epochs_of_ids(capacity):
        if kind != "plain":
            table.evict(model.optimizer if model.optimizer.built else None, keep_free=0.4)
        scope = turn(STEPS)
        timer = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda *_, scope=scope: scope.__enter__(),
            on_epoch_end=lambda *_, scope=scope: scope.__exit__(None, None, None),
        )
        model.fit(as_input(ids), y, BATCH, shuffle=False, verbose=0, callbacks=[timer])


def run_torchrec(capacity):
    """Its managed collisions alone, in a bare loop: no table, no gradient and no optimizer."""
    import torch
    from torchrec import JaggedTensor
    from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

    module = MCHManagedCollisionModule(capacity, torch.device("cpu"), LRU_EvictionPolicy(), STEPS)
    lengths = torch.ones(BATCH, dtype=torch.int64)
    for ids in epochs_of_ids(capacity):
        batches = [{"id": JaggedTensor(x, lengths=lengths)} for x in torch.tensor(ids).split(BATCH)]
        with turn(STEPS):
            for batch in batches:
                module(batch)


def measure(kind, capacity):
    if kind == "TorchRec":
        run_torchrec(capacity)
    run_keras(kind, capacity)


def report_hashing():
    import talweg

    texts = [f"item-{number}" for number in range(10**6)]
    seconds = []
    for _ in range(5):
        start = time.perf_counter()
        talweg.keys(texts)
        seconds.append(time.perf_counter() - start)
    verdict("millions of strings a second", 1 / statistics.median(seconds), 5, at_least=True)


def main():
    def add_arguments(parser):
        parser.add_argument("--capacities", nargs="+", type=int, default=[100_000, 10_000_000])
        parser.add_argument("--others", nargs="+", choices=["no kernel", "TorchRec"], default=[])

    arguments = command_line(__doc__, measure, rounds=9, add_arguments=add_arguments)
    report_hashing()
    for backend, capacity in itertools.product(arguments.backends, arguments.capacities):
        contenders = {
            kind: Contender(__file__, backend, kind=kind, capacity=capacity)
            for kind in ("plain", "keyed", *arguments.others)
            if kind != "TorchRec" or backend == "torch"
        }
        turns = race_in_rounds(contenders, arguments.rounds)
        print(f"\n{backend}, {capacity:,} rows")
        for kind in contenders:
            print(f"  {kind:<52}{statistics.median(t[kind] for t in turns):8.2f} ms a step")
        verdict("keyed / plain", ratio(turns, "keyed", "plain"), 1.6)


if __name__ == "__main__":
    main()
