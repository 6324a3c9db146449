"""Whether the manual's optimizers for tables learn on real data, in small and in large batches.

The task is BPR, as in `catching_up.py`. The baseline ranks items by their popularity.
"""

import argparse

import catching_up
import keras
import numpy as np
from harness import describe_machine, verdict

from talweg.optimizers import Adagrad, AdamW, LazyAdam

BATCHES, EPOCHS = (256, 4096), 10
RECIPES = {
    "AdamW, caught up": lambda: AdamW(0.01, 0.1, lazy=True, catch_up=True),
    "the same in bfloat16": lambda: AdamW(0.01, 0.1, **catching_up.KINDS["half-size"]),
    "row-wise Adagrad": lambda: Adagrad(0.1, 0, lazy=True, rowwise=True),
    "LazyAdam": lambda: LazyAdam(0.01),
}


def popularity(path):
    """As a model of width 1, in which all users are alike."""
    seen, held_out = catching_up.split(path)
    user_count, item_count = np.vstack([seen, held_out]).max(axis=0) + 1
    counts = np.bincount(seen[:, 1], minlength=item_count) + np.linspace(0, 0.5, item_count)
    return catching_up.hit_rate(np.ones((user_count, 1)), counts[:, None], seen, held_out)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", help="the file of interactions")
    path = parser.parse_args().path
    baseline = popularity(path)
    print(f"{keras.backend.backend()}; {describe_machine()}; popularity gives {baseline:.4f}")
    for name, make in RECIPES.items():
        for batch in BATCHES:
            keras.utils.set_random_seed(0)
            train, score = catching_up.bpr(path, make(), 0, np.random.default_rng(0), batch)
            for _ in range(EPOCHS):
                train()
            hits = score()
            verdict(f"{name}, batch {batch}: {hits:.4f}", hits / baseline, 1, at_least=True)


if __name__ == "__main__":
    main()
