"""Trajectories recorded from the libraries that talweg replaces."""

import json
import math

import keras
import numpy as np
import pytest

import talweg.addons as tfa
from support.arrays import tensor, to_numpy
from support.catalogue import cases
from support.streams import REFERENCE, gradients, initial_variables
from talweg import optimizers

RENAMED = {"lr": "learning_rate", "beta1": "beta_1", "beta2": "beta_2"}


def sign_optimizer(cls):
    def make(case, sign_decay, logbase=None, **arguments):
        if logbase is not None:
            arguments["alpha"] = math.exp(logbase)
        if isinstance(sign_decay, list):
            values = tensor(sign_decay, keras.config.floatx())
            arguments["sign_decay"] = lambda updates: values[updates]
        return cls(**arguments)

    return make


def plain(cls):
    return lambda case, **arguments: cls(**arguments)


def lazy(cls):
    return lambda case, **arguments: cls(lazy="table", **arguments)


def nadam(case, **arguments):
    if case["gradients"] == "dense":
        arguments["schedule_decay"] = None
    return optimizers.LazyNadam(lazy="table", **arguments)


def addons(case, **arguments):
    """Any class of Addons, by the name that it was recorded under."""
    name = case["source"]["class"]
    if "optimizer" in arguments:
        arguments["optimizer"] = addons(arguments["optimizer"], **arguments["optimizer"]["kwargs"])
    if name == "MultiOptimizer":
        specs = [
            {"optimizer": addons(c, **c["kwargs"]), "weights": [v]} for v, c in arguments.items()
        ]
        return tfa.optimizers.MultiOptimizer(optimizer_specs=specs)
    if arguments.pop("base_optimizer", None):
        return tfa.optimizers.extend_with_decoupled_weight_decay(keras.optimizers.Adamax)(
            **arguments
        )
    others = {
        "legacy.SGD": optimizers.SGD,
        "ExponentialMovingAverage": optimizers.ExponentialMovingAverage,
    }
    return (others.get(name) or getattr(tfa.optimizers, name))(**arguments)


FAMILIES = {
    "garden_exponentialmovingaverage": addons,
    "garden_adamweightdecay": plain(optimizers.AdamWeightDecay),
    "garden_lamb": plain(optimizers.LAMB),
    "garden_lars": plain(optimizers.LARS),
    "mamgd": plain(optimizers.MAMGD),
    "tf1_lazyamsgrad": lazy(optimizers.LazyAMSGrad),
    "tf1_lazynadam": nadam,
    "tf_addsign": sign_optimizer(optimizers.AddSign),
    "tf_powersign": sign_optimizer(optimizers.PowerSign),
    "tfa_lazyadam": lazy(optimizers.LazyAdam),
    "tfa": addons,
}
CASES = [(family, path) for family in FAMILIES for path in sorted(REFERENCE.glob(f"{family}_*"))]


def test_every_recording_has_a_family():
    schedules = set(REFERENCE.glob("schedule_*"))  # these are in the tests of schedules
    assert {path for _, path in CASES} == set(REFERENCE.glob("*_*.json")) - schedules
    assert {family for family, _ in CASES} == set(FAMILIES)


@pytest.mark.parametrize("dtype", cases(["float32", "float64"], quick=["float32"]))
@pytest.mark.parametrize(("family", "path"), CASES, ids=[path.stem for _, path in CASES])
def test_recording(family, path, dtype, request):
    if dtype == "float64":
        request.getfixturevalue("float64")
    case = json.loads(path.read_text())
    renamed = {} if family == "tfa" else RENAMED
    arguments = {renamed.get(name, name): value for name, value in case["kwargs"].items()}
    optimizer = FAMILIES[family](case, **arguments)
    variables = initial_variables(dtype, table="table")
    tolerance = case["atol"] + (1e-5 if dtype == "float32" else 0)

    def check(values, recorded):
        actual = dict(zip(("table", "bias"), values, strict=True))
        for name, expected in recorded.items():
            np.testing.assert_allclose(to_numpy(actual[name]), expected, rtol=0, atol=tolerance)

    checked = 0
    for number, step in enumerate(gradients(case["gradients"], dtype=dtype), start=1):
        optimizer.apply(step, variables)
        if str(number) in case["weights"]:
            check(variables, case["weights"][str(number)])
            checked += 1
        # Addons' SWA has zeros before its first snapshot, where ours has the current weights.
        if str(number) in case.get("averages", ()) and number > arguments.get("start_averaging", 0):
            check(optimizer.averages(), case["averages"][str(number)])
    assert checked == len(case["weights"]) > 0
