"""Incremental checkpoints against whole ones, with 4% of a table of 1,000,000 x 64 touched."""

import statistics
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import psutil
from harness import Contender, command_line, verdict

WIDTH, BATCH = 64, 4000


def new_model(rows, averaged=False):
    import keras

    from talweg import optimizers

    ids = keras.Input((), dtype="int32")
    model = keras.Sequential([ids, keras.layers.Embedding(rows, WIDTH), keras.layers.Dense(1)])
    optimizer = optimizers.LazyAdam()
    model.compile(optimizers.MovingAverage(optimizer) if averaged else optimizer, "mse")
    return model


def train(model, ids, averaged=False):
    from talweg.callbacks import UseAverages

    targets = np.random.default_rng(0).random(len(ids), "float32")
    model.fit(ids, targets, BATCH, verbose=0, callbacks=[UseAverages()] * averaged)


def timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def extra_megabytes(function):
    process, is_done, samples = psutil.Process(), threading.Event(), []

    def watch():
        while not is_done.wait(0.001):
            samples.append(process.memory_info().rss)

    before, watcher = process.memory_info().rss, threading.Thread(target=watch)
    watcher.start()
    function()
    is_done.set()
    watcher.join()
    return (max(samples) - before) / 1e6


def savers_in(folder):
    from talweg.checkpoints import ModelSaver

    whole = ModelSaver(folder / "whole", verbose=0)
    return whole, ModelSaver(folder / "deltas", incremental=True, verbose=0)


def size_of(candidate):
    return Path(candidate.path).stat().st_size


def compare(folder, rounds, averaged):
    """The same rows are in use throughout, as in a real table of hashed ids."""
    model, savers, figures = new_model(10**6, averaged), savers_in(folder), []
    ids = np.random.default_rng(0).choice(10**6, 40_000, replace=False).astype("int32")
    for step in range(rounds + 1):
        train(model, ids, averaged)
        (whole_time, whole), (time_, delta) = (timed(s.save_latest, model, step) for s in savers)
        whole_back, back = (timed(saver.resume, model)[0] for saver in savers)
        figures.append(
            (whole_time, whole_time / time_, size_of(whole) / size_of(delta), back / whole_back)
        )
    train(model, ids, averaged)
    memory = extra_megabytes(lambda: savers[1].save_latest(model, rounds + 1))
    return [*map(statistics.median, zip(*figures[1:], strict=True)), memory]


def long_run(folder, saves):
    """Other rows each time, which is the hardest case; on a tenth of the table."""
    model, (whole, deltas) = new_model(10**5), savers_in(folder)
    random, sizes, disk, restores = np.random.default_rng(0), [], [], []
    for step in range(saves):
        model.train_on_batch(random.choice(10**5, BATCH, replace=False), random.random(BATCH))
        sizes.append(size_of(deltas.save_latest(model, step)))
        disk.append(sum(path.stat().st_size for path in Path(deltas.dir).iterdir()))
        if step >= saves - 20:  # a chain of every length
            candidates = [whole.save_latest(model, step), deltas.latest()[0]]
            times = [
                min(timed(saver.restore, model, candidate)[0] for _ in range(3))
                for saver, candidate in zip((whole, deltas), candidates, strict=True)
            ]
            restores.append(times[1] / times[0])
    full = size_of(whole.latest()[0])
    return [full / statistics.mean(sizes), max(disk) / full, max(restores)]


def measure(kind, folder, **arguments):
    for figure in {"compare": compare, "long": long_run}[kind](Path(folder), **arguments):
        input()
        print(figure, flush=True)


def figures_of(backend, count, **arguments):
    with tempfile.TemporaryDirectory(dir=".") as folder:
        contender = Contender(__file__, backend, folder=folder, **arguments)
        try:
            return [contender.take_turn() for _ in range(count)]
        finally:
            contender.close()


def main():
    def add_arguments(parser):
        parser.add_argument("--saves", type=int, default=1000, help="in the long run")

    arguments = command_line(__doc__, measure, rounds=5, add_arguments=add_arguments)
    for backend in arguments.backends:
        for averaged in (False, True):
            seconds, quicker, smaller, restore, memory = figures_of(
                backend, 5, kind="compare", rounds=arguments.rounds, averaged=averaged
            )
            name = "MovingAverage(LazyAdam()) with UseAverages" if averaged else "LazyAdam"
            print(f"\n{backend}, {name}: a whole save takes {seconds:.2f} s")
            verdict("time of a whole save / of a delta", quicker, 10, at_least=True)
            verdict("size of a whole save / of a delta", smaller, 15, at_least=True)
            verdict("time of a resume from deltas / from a whole file", restore, 2)
            verdict("MB of memory for a save; the table has 256", memory, 128)
    if arguments.saves:
        smaller, disk, restore = figures_of(
            arguments.backends[0], 3, kind="long", saves=arguments.saves
        )
        print(
            f"\n{arguments.saves} saves of other rows each: {smaller:.1f} times smaller on average"
        )
        verdict("most on the disk / one whole file", disk, 2)
        verdict("longest restore / that of a whole file", restore, 2)


if __name__ == "__main__":
    main()
