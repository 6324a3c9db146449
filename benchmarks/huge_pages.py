"""What moving tables onto huge pages costs a short run, and what it saves a long one.

Each run is a new process, which trains without a pause: the move goes by the clock, so contenders
cannot take turns within a run. A run's time counts from the end of its first step.
"""

import itertools
import os
import statistics
import sys
import time

from floor import WORKLOADS, make_model
from harness import Contender, command_line, verdict
from tables import BATCH, make_data

LENGTHS = (30, 100, 300, 1000, 3000, 10_000, 30_000)


def measure(pages, length, tables, rows, width, steps):
    """After the run, each turn is answered with the seconds up to one of `LENGTHS`."""
    import keras

    os.environ["TALWEG_HUGE_PAGES"] = str(int(pages))
    model, (x, y) = make_model("adam", tables, rows, width), make_data(rows, steps, tables)
    times = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: times.append(time.perf_counter())
    )
    epochs = length // steps + 1
    model.fit(x, y, BATCH, epochs=epochs, shuffle=False, verbose=0, callbacks=[clock])
    for end in LENGTHS:
        input()
        print(times[end] - times[0], flush=True)


def seconds_of_a_run(backend, pages, lengths):
    run = Contender(__file__, backend, pages=pages, length=lengths[-1], **WORKLOADS["wide"])
    try:
        return [run.take_turn() for _ in lengths]
    finally:
        run.close()


def report(backend, lengths, rounds):
    runs = {True: [], False: []}
    for _, pages in itertools.product(range(rounds), runs):
        runs[pages].append(seconds_of_a_run(backend, pages, lengths))
    moved, plain = (list(map(statistics.median, zip(*runs[p], strict=True))) for p in runs)
    print(f"\n{backend}, wide: with huge pages / without")
    for length, first, second in zip(lengths, moved, plain, strict=True):
        verdict(f"{length:,} steps: {first:.2f} s / {second:.2f} s", first / second, 1.1)


def main():
    def add_arguments(parser):
        parser.add_argument("--longest", type=int, choices=LENGTHS, default=10_000, help="steps")

    arguments = command_line(__doc__, measure, rounds=3, add_arguments=add_arguments)
    if arguments.device != "cpu":
        sys.exit("This benchmark is of CPU kernels.")
    for backend in arguments.backends:
        report(backend, [n for n in LENGTHS if n <= arguments.longest], arguments.rounds)


if __name__ == "__main__":
    main()
