"""How well dense, lazy and caught-up AdamW rank items on real data, and how soon.

The file has a user and an item on each line, both from 1, in each user's order of time. Each user's
last item is the test, and is ranked among all that the user has not seen. There are two tasks:

- Matrix factorization learns by BPR (Rendle et al., 2009). Its score is the hit rate among 50.
- SASRec is that of `examples/next_item.py`. Its score is the NDCG among 10.
"""

import argparse
import itertools
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np
from harness import describe_machine, verdict

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import next_item

WIDTH, BATCH, SHOWN, USERS_AT_ONCE, SAMPLED = 32, 1024, 50, 256, 3000
CAUGHT_UP = {"lazy": True, "catch_up": True}
KINDS = {
    "dense": {},
    "lazy": {"lazy": True},
    "caught-up": CAUGHT_UP,
    "half-size": CAUGHT_UP | {"state_dtype": "bfloat16"},  # BPR's tables are then bfloat16 too
}


def split(path):
    events = np.loadtxt(path, "int32")
    events = events[np.argsort(events[:, 0], kind="stable")]
    is_last = np.append(events[1:, 0] != events[:-1, 0], True)
    return events[~is_last], events[is_last]


def make_model(users, items, dtype):
    user, pair = keras.Input((), dtype="int32"), keras.Input((2,), dtype="int32")
    taste = keras.layers.Embedding(users, WIDTH, name="users", dtype=dtype)(user)
    vectors = keras.layers.Embedding(items, WIDTH, name="items", dtype=dtype)(pair)
    taste, vectors = (keras.ops.cast(x, "float32") for x in (taste, vectors))
    lead = keras.ops.sum(taste * (vectors[:, 0] - vectors[:, 1]), axis=1, keepdims=True)
    return keras.Model([user, pair], lead)


def hit_rate(users, items, seen, held_out):
    users, items = users.astype("float32"), items.astype("float32")
    hits = 0
    for start in range(0, len(held_out), USERS_AT_ONCE):
        who, wanted = held_out[start : start + USERS_AT_ONCE].T
        scores = users[who] @ items.T
        of_wanted = scores[np.arange(len(who)), wanted]
        theirs = seen[slice(*np.searchsorted(seen[:, 0], [who[0], who[-1] + 1]))]
        scores[np.searchsorted(who, theirs[:, 0]), theirs[:, 1]] = scores[:, 0] = -np.inf
        hits += np.sum(np.count_nonzero(scores >= of_wanted[:, None], axis=1) <= SHOWN)
    return hits / len(held_out)


def bpr(path, optimizer, rows, generator, batch=BATCH):
    """A function that trains for an epoch, and one that scores."""
    seen, held_out = split(path)
    user_count, item_count = (np.vstack([seen, held_out]).max(axis=0) + 1).tolist()
    model = make_model(user_count, max(item_count, rows), optimizer.state_dtype)
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))

    def train():
        users, liked = generator.permutation(seen).T
        pairs = np.stack([liked, generator.integers(1, item_count, len(liked), "int32")], axis=1)
        model.fit([users, pairs], np.ones((len(users), 1)), batch, shuffle=False, verbose=0)

    def score():
        users, items = (model.get_layer(name).get_weights()[0] for name in ("users", "items"))
        return hit_rate(users, items[:item_count], seen, held_out)

    return train, score


def sasrec(path, optimizer, rows, generator):
    """Rows of padding are never drawn, and a second model ranks without them."""
    sequences, item_count = next_item.read_sequences(path)
    is_item = (np.arange(rows) < item_count).astype("int32") if rows else None
    model = next_item.SASRec(rows or item_count, SAMPLED, is_item)
    model.compile(optimizer)
    unpadded = next_item.SASRec(item_count, SAMPLED)
    unpadded((np.ones((1, 3), "int32"),) * 2)
    ranker = next_item.Ranker(unpadded)

    def score():
        for copy, weight in zip(unpadded.trainable_weights, model.trainable_weights, strict=True):
            copy.assign(keras.ops.copy(weight.value[: copy.shape[0]]))
        return next_item.ndcg(ranker, sequences, generator)

    return lambda: next_item.train_an_epoch(model, [s[:-2] for s in sequences], generator), score


class Task(NamedTuple):
    """`settings` are a rate and a weight decay each. It is scored after each of `epochs`."""

    set_up: Callable
    score: str
    epochs: tuple[int, ...]
    settings: dict[str, tuple[float, float]]


TASKS = {
    "BPR": Task(bpr, "hit rate", (2, 5, 10), {"plain": (0.001, 0.0), "decay": (0.01, 0.1)}),
    "SASRec": Task(sasrec, "NDCG", (3, 5, 7), {"plain": (0.001, 0.0), "decay": (0.001, 0.3)}),
}


def curve(path, task, setting, kind, rows, seed):
    """For each of the task's epochs, the seconds of training so far, and the score."""
    keras.utils.set_random_seed(seed)
    optimizer = talweg.optimizers.AdamW(*task.settings[setting], **KINDS[kind])
    train, score = task.set_up(path, optimizer, rows, np.random.default_rng(seed))
    seconds = 0.0
    for epoch in range(1, task.epochs[-1] + 1):
        start = time.perf_counter()
        train()
        seconds += time.perf_counter() - start
        if epoch in task.epochs:
            yield seconds, score()


def compare(arguments, name, setting, rows):
    """Each kind's mean curve."""
    task, curves = TASKS[name], {}
    print(f"\n{name}, rate and decay {task.settings[setting]}, padded to {rows:,} rows:", end=" ")
    print(f"{task.score} and seconds after {task.epochs} epochs")
    for kind in arguments.kinds:
        runs = [list(curve(arguments.path, task, setting, kind, rows, s)) for s in arguments.seeds]
        curves[kind] = np.mean(runs, axis=0)
        points = (f"{score:.5f} {seconds:6.1f} s" for seconds, score in curves[kind])
        print(f"  {kind:<12}", *points, sep="    ", flush=True)
    for above, below, bound in [("caught-up", "dense", 0.97), ("half-size", "caught-up", 0.98)]:
        if above in curves and below in curves:
            share = curves[above][-1, 1] / curves[below][-1, 1]
            verdict(f"{above} / {below}", share, bound, at_least=True)
    return curves


def plot(panels, path):
    from matplotlib.figure import Figure

    figure = Figure((2.7 * len(panels), 2.6), layout="constrained")
    axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for ax, ((name, _, rows), curves) in zip(axes, panels.items(), strict=True):
        for kind, points in curves.items():
            ax.plot(*np.vstack([[0, 0], points]).T, "o-", markevery=slice(1, None), label=kind)
        title = f"{name}, {rows:,} rows" if rows else name
        ax.set(title=title, xlabel="seconds of training", ylabel=TASKS[name].score)
    axes[0].legend(frameon=False)
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file of interactions")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS)[:3])
    settings = ["plain", "decay"]
    parser.add_argument("--settings", nargs="+", choices=settings, default=settings)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--rows", nargs="+", type=int, default=[0], help="pad the items to so many")
    parser.add_argument("--plot", metavar="PNG")
    arguments = parser.parse_args()
    print(f"{keras.backend.backend()}; {describe_machine()}")
    cases = itertools.product(arguments.tasks, arguments.settings, arguments.rows)
    panels = {case: compare(arguments, *case) for case in cases}
    if arguments.plot:
        plot(panels, arguments.plot)


if __name__ == "__main__":
    main()
