"""Every class that talweg hands out survives `pickle` and `deepcopy`, also as an instance."""

import copy
import importlib
import inspect
import json
import os
import pickle
import subprocess
import sys
from functools import partial

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, snapshot, tensor, variable
from support.models import fit, small_model
from support.processes import lean_environment
from talweg.optimizers.legacy import LegacyRMSprop

extend = talweg.addons.optimizers.extend_with_decoupled_weight_decay


def public_classes(module):
    for name in module.__all__:
        thing = getattr(module, name)
        if inspect.ismodule(thing):
            yield from public_classes(importlib.import_module(thing.__name__))
        elif inspect.isclass(thing) and thing.__module__.startswith("talweg"):
            yield f"{module.__name__}.{name}".removeprefix("talweg."), thing


BASES = [
    keras.optimizers.Adam,
    LegacyRMSprop,  # not exported, so that its extension does not exist until it is asked for
    talweg.optimizers.LazyAdam,
    talweg.addons.optimizers.LazyAdam,
]
CLASSES = dict(public_classes(talweg)) | {f"extended.{b.__module__}": extend(b) for b in BASES}
IS_BASE_ONLY = [talweg.addons.optimizers.DecoupledWeightDecayExtension]
CONCRETE = [n for n, c in CLASSES.items() if not inspect.isabstract(c) and c not in IS_BASE_ONLY]


def value_for(name, folder):
    """For an argument that has no default."""
    schedule = talweg.schedules.PowerDecay(0.5)
    block = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}
    by_name = {
        **dict.fromkeys(["optimizer", "default"], talweg.optimizers.Adam()),
        "inner_optimizer": talweg.optimizers.EpochAdam(),
        **dict.fromkeys(["dir", "path"], folder / "run"),
        **dict.fromkeys(["loss", "metric"], "mse"),
        "update_weights": False,
        "filepath": folder / "model.keras",
        "schedule": schedule,
        "schedules": [schedule, schedule],
        "boundaries": [2],
        "values": [0.5, 0.25],
        "scale_fn": reciprocal,
        "select": "bias",
        "initializer": "uniform",
        "embedding": keras.layers.Embedding(4, 2),
        "parts": {"embeddings": talweg.optimizers.SGD(0.5, 0.5)},
        "gradient_transformers": [talweg.transforms.GradientCentralization()],
        "config": block,
    }
    return by_name.get(name, 0.25 if "rate" in name or name.endswith(("decay", "factor")) else 4)


@keras.saving.register_keras_serializable("tests")
def reciprocal(x):
    return 1 / x


SPECIAL = {
    "WarmupStableDecay": lambda cls: cls(0.5, 2, stable_steps=2, decay_steps=4),
    "Rows": lambda cls: cls([1], [[0.5]]),
    "MultiOptimizer": lambda cls: cls(
        optimizer_specs=[{"optimizer": "adam", "weights": ["embeddings", "kernel"]}]
    ),
    "StepCosineDecayWithOffset": lambda cls: cls([2, 4], [0.5, 0.25]),
}


def instance_of(cls, folder):
    if issubclass(cls, BaseException):
        return cls("a message")
    if cls.__name__ in SPECIAL:
        return SPECIAL[cls.__name__](cls)
    parameters = inspect.signature(cls).parameters.values()
    required = [p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
    lengths = {"total_steps": 8} if "total_steps" in inspect.signature(cls).parameters else {}
    return cls(**{name: value_for(name, folder) for name in required} | lengths)


def copies(thing):
    return [pickle.loads(pickle.dumps(thing)), copy.deepcopy(thing)]


def described(thing):
    if isinstance(thing, keras.optimizers.schedules.LearningRateSchedule):
        return [float(thing(step)) for step in (0, 1, 5)]
    if hasattr(thing, "get_config"):
        return json.dumps(keras.saving.serialize_keras_object(thing))  # NaN equals itself as text
    if isinstance(thing, BaseException | tuple):
        return repr(thing)
    plain = (bool, int, float, str, type(None), os.PathLike)
    return {k: v if isinstance(v, plain) else type(v) for k, v in vars(thing).items()}


def test_the_search_finds_every_kind():
    kinds = "addons callbacks checkpoints config groups layers losses metrics optimizers schedules"
    assert {name.partition(".")[0] for name in CLASSES} >= {*kinds.split(), "transforms"}


def test_classes():
    assert [name for name, cls in CLASSES.items() if copies(cls) != [cls, cls]] == []


@pytest.mark.full("tensorflow", "torch")
@pytest.mark.parametrize("name", CONCRETE)
def test_instances(name, tmp_path):
    original = instance_of(CLASSES[name], tmp_path)
    for other in copies(original):
        assert type(other) is type(original)
        assert described(other) == described(original)


@pytest.mark.full
@pytest.mark.parametrize("name", [n for n in CONCRETE if issubclass(CLASSES[n], keras.Optimizer)])
@pytest.mark.in_turn
def test_a_copy_of_an_optimizer_goes_on_as_the_original(name, tmp_path):
    def stepped(optimizer, values, gradient):
        weights = [variable(values[0]), variable(values[1], "kernel")]
        optimizer.apply([tensor(gradient)] * 2, weights)
        return weights

    original = instance_of(CLASSES[name], tmp_path)
    weights = stepped(original, np.ones((2, 2, 2)), [[0.5, 1.0], [2.0, -1.0]])
    later = [[-1.0, 0.25], [0.5, 4.0]]
    others = [stepped(other, snapshot(weights), later) for other in copies(copy.deepcopy(original))]
    original.apply([tensor(later)] * 2, weights)
    for other in others:
        assert_close(other, weights)


@pytest.mark.full
def test_callbacks_that_have_run_and_weights_that_are_watched(tmp_path):
    names = [name for name in CONCRETE if name.startswith("callbacks.")]
    callbacks = [talweg.callbacks.KeepCheckpoints(tmp_path, "loss", incremental=True)]
    callbacks += [instance_of(CLASSES[n], tmp_path) for n in names if "KeepCheck" not in n]
    inner = talweg.optimizers.LazyAdam(talweg.schedules.WarmupLinear(0.125))
    wrappers = talweg.optimizers
    optimizer = wrappers.Monitored(wrappers.EpochClock(wrappers.MovingAverage(inner)))
    model = small_model(optimizer, partial(talweg.layers.KeyedEmbedding, plain_ids=True))
    fit(model, callbacks=callbacks)
    for others in copies(callbacks):
        assert list(map(type, others)) == list(map(type, callbacks))
        assert_close(others[0].model.weights, model.weights)
        assert others[0].saver.best() == callbacks[0].saver.best()
    for other in copies(model.weights):
        assert_close(other, model.weights)


@pytest.mark.once
@pytest.mark.parametrize("location", ["memory://pickled", "run"])
def test_a_copy_of_a_saver_goes_on_in_its_folder(location, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saver, model = talweg.checkpoints.ModelSaver(location), small_model("sgd")
    for step, other in enumerate(copies(saver), start=1):
        other.save_keep(model, step)
    assert sorted(candidate.step for candidate in saver.kept()) == [1, 2]


PROGRAM = """
import pickle, sys
classes, optimizer, model = (pickle.load(sys.stdin.buffer) for _ in range(3))
print(*(cls.__bases__[1].__module__ for cls in classes), optimizer.weight_decay)
print(type(model.optimizer.inner_optimizer).__name__)
"""


@pytest.mark.full
@pytest.mark.once
def test_classes_made_at_run_time_load_in_a_new_process():
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    model.compile(talweg.optimizers.Lookahead(extend(keras.optimizers.Nadam)(0.5)), "mse")
    things = (
        [extend(base) for base in BASES],
        extend(keras.optimizers.Lion)(0.25),
        model,
    )
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM],
        input=b"".join(map(pickle.dumps, things)),
        capture_output=True,
        env=lean_environment(),
    )
    expected = [*(base.__module__ for base in BASES), "0.25", "NadamWithDecoupledWeightDecay"]
    assert result.stdout.decode().split() == expected, result.stderr.decode()
