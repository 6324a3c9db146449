"""How well dense, lazy and caught-up AdamW rank items on real data, and how soon.

The file has a user and an item on each line, both from 1, in each user's order of time. Matrix
factorization learns from all but each user's last item, by BPR (Rendle et al., 2009). The score is
the share of users whose last item is among their best 50 of those that they have not seen.
"""

import argparse
import statistics
import time
from functools import partial

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np
from harness import describe_machine, verdict

WIDTH, BATCH, SHOWN, USERS_AT_ONCE = 32, 1024, 50, 256
EPOCHS = (2, 5, 10)
SETTINGS = {"no decay": (0.001, 0.0), "decay": (0.01, 0.1)}
KINDS = {"dense": {}, "lazy": {"lazy": True}, "caught up": {"lazy": True, "catch_up": True}}


def split(path):
    events = np.loadtxt(path, "int32")
    events = events[np.argsort(events[:, 0], kind="stable")]
    is_last = np.append(events[1:, 0] != events[:-1, 0], True)
    return events[~is_last], events[is_last]


def make_model(users, items):
    user, pair = keras.Input((), dtype="int32"), keras.Input((2,), dtype="int32")
    taste = keras.layers.Embedding(users, WIDTH, name="users")(user)
    vectors = keras.layers.Embedding(items, WIDTH, name="items")(pair)
    lead = keras.ops.sum(taste * (vectors[:, 0] - vectors[:, 1]), axis=1, keepdims=True)
    return keras.Model([user, pair], lead)


def hit_rate(model, seen, held_out, item_count):
    users, items = (model.get_layer(name).get_weights()[0] for name in ("users", "items"))
    hits = 0
    for start in range(0, len(held_out), USERS_AT_ONCE):
        who, wanted = held_out[start : start + USERS_AT_ONCE].T
        scores = users[who] @ items[:item_count].T
        of_wanted = scores[np.arange(len(who)), wanted]
        theirs = seen[slice(*np.searchsorted(seen[:, 0], [who[0], who[-1] + 1]))]
        scores[np.searchsorted(who, theirs[:, 0]), theirs[:, 1]] = scores[:, 0] = -np.inf
        hits += np.sum(np.count_nonzero(scores >= of_wanted[:, None], axis=1) <= SHOWN)
    return hits / len(held_out)


def run(seen, held_out, optimizer, seed, rows):
    """After each of `EPOCHS`, the score and the seconds of training so far."""
    keras.utils.set_random_seed(seed)
    generator = np.random.default_rng(seed)
    user_count, item_count = (np.vstack([seen, held_out]).max(axis=0) + 1).tolist()
    model = make_model(user_count, max(item_count, rows))
    model.compile(optimizer, keras.losses.BinaryCrossentropy(from_logits=True))
    seconds = 0.0
    for epoch in range(1, EPOCHS[-1] + 1):
        users, liked = generator.permutation(seen).T
        pairs = np.stack([liked, generator.integers(1, item_count, len(liked), "int32")], axis=1)
        start = time.perf_counter()
        model.fit([users, pairs], np.ones((len(users), 1)), BATCH, shuffle=False, verbose=0)
        seconds += time.perf_counter() - start
        if epoch in EPOCHS:
            yield hit_rate(model, seen, held_out, item_count), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file of interactions")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", type=int, default=0, help="pad the items' table to so many")
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    arguments = parser.parse_args()
    print(f"{keras.backend.backend()}; {describe_machine()}")
    seen, held_out = split(arguments.path)
    for name in arguments.settings:
        rate, decay = SETTINGS[name]
        print(f"\nrate {rate}, weight decay {decay}: hit rate and seconds after {EPOCHS} epochs")
        final = {}
        for kind, options in KINDS.items():
            make = partial(talweg.optimizers.AdamW, rate, decay, **options)
            seeds = range(arguments.seeds)
            curves = [list(run(seen, held_out, make(), seed, arguments.rows)) for seed in seeds]
            final[kind] = statistics.mean(curve[-1][0] for curve in curves)
            points = (f"{score:.4f} {seconds:6.1f} s" for score, seconds in np.mean(curves, axis=0))
            print(f"  {kind:<12}", *points, sep="    ", flush=True)
        verdict("caught up / dense", final["caught up"] / final["dense"], 0.97, at_least=True)


if __name__ == "__main__":
    main()
