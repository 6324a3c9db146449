"""A `fit` step with `IgnoreMissing("mse")` against one with "mse", on the example's model."""

import runpy
from pathlib import Path

import numpy as np
from harness import Contender, command_line, fit_in_turns, race, verdict


def measure(ignore_missing):
    import talweg

    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "missing_labels.py"))
    batch_size = example["BATCH_SIZE"]
    x, y = (np.resize(z, (300 * batch_size, z.shape[1])) for z in example["load_visits"]()[:2])
    if ignore_missing:
        fit_in_turns(example["lab_model"](talweg.losses.IgnoreMissing("mse")), x, y, batch_size)
    else:
        fit_in_turns(example["lab_model"]("mse"), x, np.nan_to_num(y), batch_size)


def main():
    arguments = command_line(__doc__, measure, rounds=21)
    for backend in arguments.backends:
        contenders = {x: Contender(__file__, backend, ignore_missing=x) for x in (True, False)}
        ms = race(contenders, arguments.rounds)
        verdict(
            f"{backend}: {ms[True]:.2f} / {ms[False]:.2f} ms a step", ms[True] / ms[False], 1.15
        )


if __name__ == "__main__":
    main()
