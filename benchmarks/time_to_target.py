"""How soon each optimizer reaches the best validation loss of a tuned Keras AdamW.

Loss curves do not depend on the machine's load, and are kept in `--curves`. Wall time is steps
times the time of a `fit` step, for which the optimizers take turns.
"""

import json
import os
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
from harness import Contender, command_line, fit_in_turns, race

SEEDS = (0, 1, 2)
LADDERS = {
    "beta_1": (0.3, 0.5, 0.7, 0.9, 0.95),
    "beta_2": (0.8, 0.95, 0.999),
    "weight_decay": (0.001, 0.01, 0.1, 1.0),
}
SHORTER_LENGTHS = (0.7, 0.5, 0.35, 0.25, 0.18)
EVALUATIONS = 10
REFERENCE = "Keras AdamW"


def rows_of(data, ids):
    x, y = data
    return [part[ids] for part in x] if isinstance(x, list) else x[ids], y[ids]


def trainer(task, name, settings):
    """Compiles once; each run starts from its seed's weights and from fresh optimizer state."""
    import keras

    model = task.compiled_for(name, settings)
    optimizer = model.optimizer
    optimizer.build(model.trainable_variables)
    fresh_state = [np.array(variable.numpy()) for variable in optimizer.variables]

    def validation_loss():
        size = len(task.validation[1])
        logs = model.evaluate(*task.validation, size, 0, return_dict=True)
        return np.nan_to_num(logs["loss"], nan=1e9)

    def curve(rate, length, seed):
        """[step, loss] pairs, under a tenth of linear warm-up and a linear decay to 0."""
        keras.utils.set_random_seed(seed)
        for ours, initial in zip(model.variables, task.model("sgd").variables, strict=True):
            ours.assign(initial.numpy())
        optimizer.set_weights(fresh_state)
        steps, size = round(length * task.steps), len(task.training[1])
        epochs = range(steps * task.batch_size // size + 1)
        order = np.concatenate([np.random.default_rng([seed, e]).permutation(size) for e in epochs])
        due, points = np.linspace(0, steps, EVALUATIONS + 1).round(), []
        for step in range(1, steps + 1):
            share = min(10 * step / steps, (steps + 1 - step) / (0.9 * steps + 1))
            optimizer.learning_rate = rate * share
            ids = order[(step - 1) * task.batch_size : step * task.batch_size]
            model.train_on_batch(*rows_of(task.training, ids))
            if step in due:
                points.append([step, validation_loss()])
        return np.array(points)

    return curve


def curves_for(task, name):
    """A function from settings, a run's length and a seed to that run's curve."""
    compiled = lru_cache(3)(lambda **settings: trainer(task, name, settings))

    @cache
    def curve(length, seed, learning_rate, **settings):
        return compiled(**settings)(learning_rate, length, seed)

    return curve


def best_settings(settings, curve):
    """Each setting in turn moves along its ladder, for as long as a full run ends lower."""

    def loss(settings):
        return curve(1.0, SEEDS[0], **settings)[:, 1].min()

    ladders = LADDERS | {"learning_rate": [settings["learning_rate"] * 2**k for k in range(-9, 9)]}
    for name in filter(settings.__contains__, ["learning_rate", *LADDERS, "learning_rate"]):
        ladder, place = ladders[name], ladders[name].index(settings[name])
        for way in (ladder[:place][::-1], ladder[place + 1 :]):
            for value in way:
                if loss(tried := settings | {name: value}) >= loss(settings):
                    break
                settings = tried
            if settings[name] != ladder[place]:
                break
    return settings


def outcome(curve, settings, length):
    mean = np.mean([curve(length, seed, **settings) for seed in SEEDS], axis=0)
    best = mean[:, 1].min()
    return {"settings": settings, "length": length, "curve": mean.tolist(), "best": best}


def tuned(first, curve, target):
    """The same search for all. Without a target, the lowest loss that it finds becomes that."""
    tried = [outcome(curve, best_settings(first, curve), 1.0)]
    for length in SHORTER_LENGTHS:
        longer = tried[-1]
        tried.append(outcome(curve, longer["settings"], length))
        if tried[-1]["best"] > max(longer["best"], target or -np.inf):
            break
    target = target or min(each["best"] for each in tried)
    for each in tried:
        each["steps"] = next((int(step) for step, loss in each["curve"] if loss <= target), None)
    return min(tried, key=lambda each: (each["steps"] or np.inf, each["best"])) | {"target": target}


def curves_of(task_name, folder):
    from tasks import TASKS

    path, task = folder / f"{task_name}.json", TASKS[task_name](full_size=False)
    results = json.loads(path.read_text()) if path.exists() else {}
    for name in [name for name in task.contenders if name not in results]:
        curve = curves_for(task, name)
        target = None if name == REFERENCE else results[REFERENCE]["target"]
        results[name] = tuned(task.contenders[name][1], curve, target)
        path.write_text(json.dumps(results))
        print(task_name, name, {k: v for k, v in results[name].items() if k != "curve"}, flush=True)
    return results


def measure(task_name, name):
    from tasks import TASKS

    task = TASKS[task_name](full_size=True)
    model = task.compiled_for(name, task.contenders[name][1] | {"learning_rate": 0.001})
    steps = 10 if (task_name, name) == ("movielens", REFERENCE) else task.steps // 10
    ids = np.resize(np.arange(len(task.training[1])), steps * task.batch_size)
    fit_in_turns(model, *rows_of(task.training, ids), task.batch_size)


def report(task_name, results, ms, ax):
    target = results[REFERENCE]["target"]
    baseline = results[REFERENCE]["steps"]
    print(f"\n{task_name}: target {target:.4f}; times as a share of {REFERENCE}'s")
    print(f"  {'':<20}learning_rate, {', '.join(LADDERS)}")
    for name, result in results.items():
        steps, losses = np.transpose(result["curve"])
        settings = ", ".join(f"{value:g}" for value in result["settings"].values())
        line = f"  {name:<20}{settings:<26}best {losses.min():.4f}{ms[name]:8.2f} ms"
        if result["steps"]:
            seconds = result["steps"] * ms[name] / 1000
            line += f"{result['steps']:6} steps{seconds:8.2f} s"
            line += f"{1000 * seconds / baseline / ms[REFERENCE]:8.3f}"
        print(line if result["steps"] else f"{line}   never", flush=True)
        ax.plot(steps * ms[name] / 1000, losses, label=name, lw=2.5 if name == REFERENCE else 1)
    ax.axhline(target, color="black", linestyle=":")
    lowest = min(loss for result in results.values() for _, loss in result["curve"])
    middle = np.median([result["curve"][1][1] for result in results.values()])
    ax.set(title=task_name, xscale="log", xlabel="seconds", ylabel="validation loss")
    ax.set_ylim(lowest - 0.05 * (middle - lowest), middle)
    ax.xaxis.set_major_formatter("{x:g}")
    ax.xaxis.set_minor_formatter("{x:g}" if np.ptp(np.log10(ax.get_xlim())) < 2 else "")
    ax.tick_params(axis="x", which="minor", labelsize=6)
    ax.legend(fontsize="small")


def add_arguments(parser):
    parser.add_argument("--tasks", nargs="+", default=["movielens", "mnist", "text"])
    parser.add_argument("--curves", type=Path, default=Path(".curves"), metavar="DIR")
    parser.add_argument("--plot", default="time_to_target.png", metavar="PNG")
    parser.set_defaults(backends=["jax"])


def main():
    from matplotlib.figure import Figure

    arguments = command_line(__doc__, measure, rounds=5, add_arguments=add_arguments)
    (backend,) = arguments.backends
    os.environ["KERAS_BACKEND"] = backend
    arguments.curves.mkdir(exist_ok=True)
    found = {name: curves_of(name, arguments.curves) for name in arguments.tasks}
    figure = Figure((5 * len(found), 4), layout="constrained")
    axes = figure.subplots(1, len(found), squeeze=False)[0]
    for ax, (task_name, results) in zip(
        axes, found.items() if arguments.rounds else (), strict=False
    ):
        runners = {n: Contender(__file__, backend, task_name=task_name, name=n) for n in results}
        report(task_name, results, race(runners, arguments.rounds), ax)
    figure.savefig(arguments.plot, dpi=80)


if __name__ == "__main__":
    main()
