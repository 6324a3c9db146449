"""SIGKILL a process that does nothing but save, and check what it leaves each time."""

import argparse
import contextlib
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np


def new_model():
    return keras.Sequential([keras.Input((300,)), keras.layers.Dense(300, use_bias=False)])


def open_store(folder):
    is_incremental = Path(folder).name == "incremental"
    return talweg.checkpoints.ModelSaver(folder, 2, 1, incremental=is_incremental, verbose=0)


def weights_at(step):
    """Each step writes its number into ten rows, so a checkpoint shows whether it is whole."""
    rows = step - (step - np.arange(300) // 10) % 30
    return np.repeat(rows[:, None], 300, axis=1)


def score_at(step):
    return random.Random(step).random()


def save_forever(folder, confirmations):
    saver, model = open_store(folder), new_model()
    for step in range(saver.resume(model) + 1, sys.maxsize):
        model.set_weights([weights_at(step)])
        saver.save_best(model, score_at(step), step)
        saver.save_latest(model, step)
        confirmations.send(step)


def losses_in(folder, confirmed):
    saver, model, losses = open_store(folder), new_model(), []
    listed = saver.best() + saver.latest()
    for candidate in listed:
        saver.restore(model, candidate)
        if np.any(model.get_weights()[0] != weights_at(candidate.step)):
            losses.append(f"{candidate} holds other weights")
    if saver.resume(model) < confirmed:
        losses.append(f"step {confirmed} is gone")
    due = sorted(map(score_at, range(1, confirmed + 1)))[:2]
    held = [candidate.score for candidate in saver.best()]
    if len(held) < len(due) or any(h > d for h, d in zip(held, due, strict=False)):
        losses.append(f"the best scores are {held}, not {due}")
    return losses


def leftovers_in(folder):
    """A save clears what the killed ones have left."""
    open_store(folder).save_latest(new_model(), 10**8)
    listed = json.loads(Path(folder, "talweg-index.json").read_text())["files"]
    strangers = set(os.listdir(folder)) - {*listed, "talweg-index.json", ".talweg-lock"}
    return [f"{name} is left over" for name in strangers]


def kill_repeatedly(folder, kills):
    """The number of confirmed saves, and all that went wrong."""
    context = multiprocessing.get_context("forkserver")  # imports the back end once
    context.set_forkserver_preload(["talweg"])
    delays, losses, confirmed = random.Random(0), [], 0
    for _ in range(kills):
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=save_forever, args=(folder, sender))
        child.start()
        sender.close()
        confirmed = receiver.recv()
        time.sleep(delays.uniform(0, 0.1))
        child.kill()
        child.join()
        with contextlib.suppress(EOFError):
            while True:
                confirmed = receiver.recv()
        losses += losses_in(folder, confirmed)
    return confirmed, losses + leftovers_in(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--incremental", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        folder = Path(directory, "incremental" if arguments.incremental else "whole")
        saves, problems = kill_repeatedly(folder, arguments.kills)
    print(f"{arguments.kills} kills, {saves} confirmed saves, {len(problems)} losses", *problems)
    sys.exit(bool(problems))
