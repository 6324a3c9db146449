"""How close lazy training comes to the floor, which is the same model with its tables frozen."""

import math
import os
import select
import statistics
import sys
import tempfile
import time

from harness import Contender, command_line, fit_in_turns, race_in_rounds, ratio, turn, verdict
from tables import BATCH, make_data

WORKLOADS = {
    "wide": {"tables": 2, "rows": 1_000_000, "width": 64, "steps": 100},
    "many": {"tables": 26, "rows": 200_000, "width": 16, "steps": 30},
}


def make_model(kind, tables, rows, width, stock=False, kernels=True):
    import keras

    from talweg import groups, layers, optimizers

    layer = keras.layers.Embedding if stock else layers.SparseEmbedding
    inputs = [keras.Input((), dtype="int32") for _ in range(tables)]
    initializer = "ones" if rows > 10**6 else "uniform"  # random ones need thrice the memory
    alike = {"trainable": kind != "floor", "dtype": "bfloat16" if kind == "half" else None}
    vectors = [layer(rows, width, initializer, **alike)(ids) for ids in inputs]
    hidden = keras.layers.Dense(64, activation="relu")(keras.layers.Concatenate()(vectors))
    model = keras.Model(inputs, keras.layers.Dense(1)(hidden))
    options = {"jit_compile": "auto" if kernels else False}
    weights = model.trainable_weights
    scaled = [groups.Group(weights[i % len(weights) :: 24], 0.99**i) for i in range(24)]
    make_optimizer = {
        "floor": keras.optimizers.Adam,
        "keras": keras.optimizers.Adam,
        "adam": lambda: optimizers.LazyAdam(**options),
        "half": lambda: optimizers.LazyAdam(state_dtype="bfloat16", **options),
        "decayed": lambda: optimizers.AdamW(lazy=True, **options),
        "caught up": lambda: optimizers.AdamW(lazy=True, catch_up=True, **options),
        "clipped": lambda: optimizers.LazyAdam(global_clipnorm=1.0, **options),
        "grouped": lambda: optimizers.LazyAdam(groups=scaled, **options),
        "averaged": lambda: optimizers.MovingAverage(optimizers.LazyAdam(**options), **options),
        "adagrad": lambda: optimizers.Adagrad(0.01, lazy=True, rowwise=True, **options),
    }[kind]
    model.compile(make_optimizer(), "mse")
    return model


def run_fbgemm(tables, rows, width, steps, zipf):
    """The same model in a bare torch loop, with batches prepared beforehand."""
    import torch
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm

    on_host = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
    embeddings = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, width, *on_host)] * tables,
        optimizer=fbgemm.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.01,
    )
    head = torch.nn.Sequential(
        torch.nn.Linear(tables * width, 64), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    )
    optimizer = torch.optim.Adagrad(head.parameters(), 0.01)
    ids, y = make_data(rows, steps, tables, zipf)
    columns = [torch.from_numpy(column).long().split(BATCH) for column in ids]
    batches = [torch.cat(batch) for batch in zip(*columns, strict=True)]
    targets, offsets = torch.from_numpy(y).split(BATCH), torch.arange(tables * BATCH + 1)
    while True:
        with turn(steps):
            for batch, target in zip(batches, targets, strict=True):
                torch.nn.functional.mse_loss(head(embeddings(batch, offsets)), target).backward()
                optimizer.step()
                optimizer.zero_grad()


def time_first_step(model, x, y):
    """From a built model to the end of its first step, in seconds."""
    input()
    start = time.perf_counter()
    model.fit([ids[:BATCH] for ids in x], y[:BATCH], BATCH, verbose=0)
    print(time.perf_counter() - start, flush=True)


def move_to_huge_pages(model, x, y):
    """A run takes half a minute to get there, so this one moves a page at each step."""
    import keras

    from talweg.kernels import huge_pages

    def hurry(batch, logs):
        huge_pages.SCHEDULE[0] = 0

    select.select([sys.stdin], [], [])  # for its turn: torch's threads crawl on shared cores
    model.fit(x, y, BATCH, shuffle=False, verbose=0)
    time.sleep(1)  # nothing moves in the first second
    numbers = sum(math.prod(v.shape) for v in (*model.weights, *model.optimizer.variables))
    epochs = math.ceil(4 * numbers / 2**21 / (len(y) / BATCH))
    callbacks = [keras.callbacks.LambdaCallback(on_train_batch_end=hurry)]
    model.fit(x, y, BATCH, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)


def measure(kind, tables, rows, width, steps, zipf=False, cache=None, pages=True, **variant):
    if kind == "fbgemm":
        run_fbgemm(tables, rows, width, steps, zipf)
    os.environ["TALWEG_HUGE_PAGES"] = str(int(pages))
    model, (x, y) = (
        make_model(kind, tables, rows, width, **variant),
        make_data(rows, steps, tables, zipf),
    )
    if cache:
        os.environ["TALWEG_CACHE_DIR"] = cache
        time_first_step(model, x, y)
        return
    if pages and variant.get("kernels", True) and kind not in ("floor", "keras"):
        move_to_huge_pages(model, x, y)
    fit_in_turns(model, x, y, BATCH)


def run_race(title, backend, workload, entries, rounds):
    contenders = {
        name: Contender(__file__, "torch" if name == "FBGEMM" else backend, **workload | arguments)
        for name, arguments in entries.items()
    }
    turns = race_in_rounds(contenders, rounds)
    print(f"\n{backend}, {title}")
    for name in entries:
        print(f"  {name:<52}{statistics.median(t[name] for t in turns):8.2f} ms a step")
    return turns


def show_ratio(turns, above, below):
    print(f"  {f'{above} / {below}':<52}{ratio(turns, above, below):8.2f}", flush=True)


MAIN = {
    "floor": {"kind": "floor"},
    "LazyAdam": {"kind": "adam"},
    "row-wise Adagrad": {"kind": "adagrad"},
    "FBGEMM": {"kind": "fbgemm"},
}


def report_targets(backend, name, rounds):
    turns = run_race(name, backend, WORKLOADS[name], MAIN, rounds)
    bound = 0.75 if name == "many" else 1.0 if backend == "jax" else 1.25
    verdict("LazyAdam / floor", ratio(turns, "LazyAdam", "floor"), 1.6)
    verdict("row-wise Adagrad / FBGEMM", ratio(turns, "row-wise Adagrad", "FBGEMM"), bound)


def report_zipf(backend, name, rounds):
    turns = run_race(f"{name}, Zipf ids", backend, WORKLOADS[name] | {"zipf": True}, MAIN, rounds)
    show_ratio(turns, "LazyAdam", "floor")
    show_ratio(turns, "row-wise Adagrad", "FBGEMM")


def report_large(backend, name, rounds):
    """Adam's state for these would not fit in 24 GB beside a second contender."""
    workload = WORKLOADS[name] | {"rows": 10 * WORKLOADS[name]["rows"]}
    entries = {key: MAIN[key] for key in ("floor", "row-wise Adagrad", "FBGEMM")}
    turns = run_race(f"{name}, 10 times the rows", backend, workload, entries, rounds)
    show_ratio(turns, "row-wise Adagrad", "floor")
    show_ratio(turns, "row-wise Adagrad", "FBGEMM")


def report_variants(backend, name, rounds):
    variants = {
        "stock layer": {"kind": "adam", "stock": True},
        "global_clipnorm": {"kind": "clipped"},
        "MovingAverage": {"kind": "averaged"},
        "no huge pages": {"kind": "adam", "pages": False},
        "no kernels": {"kind": "adam", "kernels": False},
    }
    entries = {"LazyAdam": MAIN["LazyAdam"], **variants}
    turns = run_race(f"{name}, variants", backend, WORKLOADS[name], entries, rounds)
    for variant in variants:
        show_ratio(turns, variant, "LazyAdam")


def report_groups(backend, name, rounds):
    entries = {"LazyAdam": MAIN["LazyAdam"], "24 groups": {"kind": "grouped"}}
    turns = run_race(f"{name}, groups", backend, WORKLOADS[name], entries, rounds)
    verdict("24 groups / LazyAdam", ratio(turns, "24 groups", "LazyAdam"), 1.1)


def report_catching_up(backend, name, rounds):
    entries = {"lazy AdamW": {"kind": "decayed"}, "with catch_up": {"kind": "caught up"}}
    turns = run_race(f"{name}, catching up", backend, WORKLOADS[name], entries, rounds)
    verdict("with catch_up / lazy AdamW", ratio(turns, "with catch_up", "lazy AdamW"), 1.15)


def report_half_size(backend, name, rounds):
    """The tables and the state are bfloat16."""
    entries = {
        "float32": MAIN["LazyAdam"],
        "bfloat16": {"kind": "half"},
        "bfloat16, 20,000 rows": {"kind": "half", "rows": 20_000},
    }
    turns = run_race(f"{name}, half size", backend, WORKLOADS[name], entries, rounds)
    verdict("bfloat16 / float32", ratio(turns, "bfloat16", "float32"), 1.2)
    verdict("all rows / 20,000 rows", ratio(turns, "bfloat16", "bfloat16, 20,000 rows"), 2)


def report_stock(backend, name, rounds):
    """With Keras's own layer throughout, so that only the optimizer differs."""
    entries = {
        "Keras's Adam": {"kind": "keras", "steps": 2},
        "LazyAdam": {"kind": "adam"},
        "LazyAdam, 20,000 rows": {"kind": "adam", "rows": 20_000},
    }
    turns = run_race(
        f"{name}, stock layer", backend, WORKLOADS[name] | {"stock": True}, entries, rounds
    )
    show_ratio(turns, "Keras's Adam", "LazyAdam")
    verdict("all rows / 20,000 rows", ratio(turns, "LazyAdam", "LazyAdam, 20,000 rows"), 2)


def report_first_step(backend, name, rounds):
    print(f"\n{backend}, {name}: seconds to the end of the first step")
    with tempfile.TemporaryDirectory() as cache:
        for label, kernels in (("no kernels", False), ("cold cache", True), ("warm cache", True)):
            arguments = WORKLOADS[name] | {"kind": "adam", "kernels": kernels, "cache": cache}
            (only,) = race_in_rounds({label: Contender(__file__, backend, **arguments)}, 0)
            print(f"  {label:<52}{only[label]:8.2f}", flush=True)


# Each with its rounds. Those with a target near the noise need the most.
REPORTS = {
    "targets": (report_targets, 9),
    "zipf": (report_zipf, 9),
    "large": (report_large, 3),
    "variants": (report_variants, 3),
    "groups": (report_groups, 9),
    "catch-up": (report_catching_up, 9),
    "half-size": (report_half_size, 9),
    "stock": (report_stock, 5),
    "first-step": (report_first_step, 0),
}


def main():
    def add_arguments(parser):
        parser.add_argument("--reports", nargs="+", choices=REPORTS, default=list(REPORTS))
        parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))

    arguments = command_line(__doc__, measure, rounds=None, add_arguments=add_arguments)
    if arguments.device != "cpu":
        sys.exit("This benchmark is of CPU kernels.")
    for report, rounds in map(REPORTS.get, arguments.reports):
        for backend in arguments.backends:
            for name in arguments.workloads:
                report(backend, name, arguments.rounds or rounds)


if __name__ == "__main__":
    main()
