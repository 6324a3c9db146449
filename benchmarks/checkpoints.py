"""The time of a checkpoint against a plain `model.save` plus fsync, and over a long run."""

import hashlib
import os
import statistics
import tempfile
import time
from pathlib import Path

from harness import Contender, command_line, race, turn, verdict


def model_of(megabytes):
    import keras

    rows = max(int(megabytes * 1e6 / 4 / 1000 / 10), 1)
    ids = keras.Input((), dtype="int32")
    return keras.Model(ids, [keras.layers.Embedding(rows, 1000)(ids) for _ in range(10)])


def save_in_turns(kind, folder):
    import keras

    import talweg

    model, saver = model_of(500), talweg.checkpoints.ModelSaver(folder / "saver", verbose=0)
    keeper = talweg.callbacks.KeepCheckpoints(folder / "keeper", keep_best=0, background=True)
    keeper.set_model(model)
    keeper.set_params({"verbose": 0})
    saved = saver.save_latest(model, 0)
    for step in range(10**6):
        keeper.on_train_begin()
        with turn(1, then=keeper.on_train_end):
            if kind == "plain":
                model.save(folder / "model.keras")
                with open(folder / "model.keras", "rb+") as file:
                    os.fsync(file.fileno())
            elif kind == "load_model":
                keras.saving.load_model(saved.path)
            elif kind == "checksum":
                with open(saved.path, "rb") as file:
                    hashlib.file_digest(file, "sha256")
            elif kind == "resume":
                saver.resume(model)
            elif kind == "saver":
                saver.save_latest(model, step)
            else:
                keeper.on_epoch_end(step)


def growth(folder):
    """Milliseconds a save at step 10,000, over those in a new store, taking turns."""
    import keras

    import talweg

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    old, new = (talweg.checkpoints.ModelSaver(folder / n, save_format="weights") for n in "ab")

    def seconds(saver, step):
        start = time.perf_counter()
        saver.save_best(model, -step, step)
        return time.perf_counter() - start

    for step in range(10_000):
        seconds(old, step)
    late, early = zip(
        *[(seconds(old, 10_000 + i), seconds(new, i)) for i in range(200)], strict=True
    )
    return statistics.median(late) / statistics.median(early)


def measure(kind, folder):
    if kind == "growth":
        input()
        print(growth(Path(folder)), flush=True)
    else:
        save_in_turns(kind, Path(folder))


def main():
    arguments = command_line(__doc__, measure, rounds=5)
    with tempfile.TemporaryDirectory(dir=".") as root:

        def enter(backend, kind):
            return Contender(__file__, backend, kind=kind, folder=tempfile.mkdtemp(dir=root))

        for backend in arguments.backends:
            kinds = ("plain", "saver", "background", "load_model", "checksum", "resume")
            ms = race({kind: enter(backend, kind) for kind in kinds}, arguments.rounds)
            print(f"\n{backend}, 500 MB: model.save and fsync take {ms['plain']:.0f} ms")
            verdict("ModelSaver / plain", ms["saver"] / ms["plain"], 1.25)
            verdict("stall of a background save / plain", ms["background"] / ms["plain"], 0.33)
            loading = (ms["resume"] - ms["checksum"]) / ms["load_model"]
            verdict("resume, less its checksum / load_model", loading, 1.5)
        ratio = race({"growth": enter(arguments.backends[0], "growth")}, rounds=0)["growth"]
        print(f"\nA save after 10,000 others takes {ratio:.2f} times one in a new store.")


if __name__ == "__main__":
    main()
