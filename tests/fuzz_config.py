"""Mutate configs of every format. Anything but a factory or a `ConfigError` is a failure."""

import argparse
import json
import random
import re
import tempfile
import warnings
from pathlib import Path

import yaml

from talweg.config import ConfigError, load

CASES = json.loads((Path(__file__).parent / "data" / "expected-synthetic.json").read_text())
PIECES = [
    *"{}[]<>:,;'\"#\\\n\t=-.*&!?|0",
    "",
    "null",
    "1e999",
    "-1",
    "true",
    "[]",
    "{}",
    "<<: ",
    "é",
]
PIECES += ["type", "schedule", "ema", "optimizer", "learning_rate", "9" * 400, "train_config"]


def samples():
    for case in CASES.values():
        config = case["config"]
        if isinstance(config, str):
            yield config
        else:
            yield from (
                yaml.safe_dump({"trainer": {"optimizer_config": config}}),
                json.dumps(config),
            )
    yield '[optimizer]\ntype = "sgd"\nsgd.momentum = 0.9\n[learning_rate]\ntype = "constant"\n'


def mutated(text, rng):
    tokens = re.findall(r"[\w.]+|\s+|.", text)
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(tokens))
        tokens[place : place + rng.randrange(3)] = [rng.choice(rng.choice([PIECES, tokens]))]
    return "".join(tokens)


def fuzz(runs, seed):
    """How many were loaded, and how many refused."""
    rng, texts, loaded = random.Random(seed), list(samples()), 0
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, "config")
        for _ in range(runs):
            path.write_text(mutated(rng.choice(texts), rng), "utf-8")
            try:
                factory = load(path)
            except ConfigError:
                continue
            except Exception as error:
                error.add_note(f"The input: {path.read_text('utf-8')!r}")
                raise
            assert load(factory.to_dict()) == factory, path.read_text("utf-8")
            loaded += 1
    return loaded, runs - loaded


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=1)
    print("{} loaded, {} refused".format(*fuzz(**vars(parser.parse_args()))))
