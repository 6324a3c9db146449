"""Schedules against recordings, torch, and values worked out by hand."""

import json
import math

import keras
import numpy as np
import pytest

from support.arrays import assert_close, compiled_apply, tensor, variable
from support.streams import REFERENCE
from talweg import schedules as s
from talweg.optimizers import SGD


@keras.saving.register_keras_serializable("tests")
def reciprocal(x):
    return 1 / x


def falling():
    return s.PolynomialDecay(1.0, 10, 0.0)  # 1 - step / 10


# Each schedule with its values at steps 0, 1, 2, ...
CASES = [
    (s.Constant(0.5), [0.5, 0.5]),
    (s.LinearWarmup(falling(), 2, 0.2), [0.2, 0.5, 0.8, 0.7]),
    (s.LinearWarmup(0.5, 0), [0.5, 0.5]),
    (s.PolynomialWarmup(falling(), 4, 2), [0.0375, 0.0375, 0.15, 0.3375, 0.6, 0.5]),
    (s.Offset(falling(), 2), [1.2, 1.1, 1, 0.9]),
    (s.Join([0.3, falling(), s.LinearWarmup(1, 2)], [1, 3]), [0.3, 1, 0.9, 0, 0.5, 1]),
    (s.AnnealThenHold(falling(), 0.1, 1, 3), [1, 0.9, 0.7, 0.3, 0.1, 0.1]),
    (s.PiecewiseConstantWithWarmup([2, 4], [0.2, 1, 0.1]), [0.2, 0.6, 1, 1, 0.1]),
    (s.PiecewiseConstantWithWarmup([2], [0.2, 1], warmup=False), [0.2, 0.2, 1]),
    (s.CosineDecayWithHold(1, 6, 0.5, 2, 1), [0.5, 0.75, 1, 1, 0.75, 0.25, 0, 0]),
    (s.CosineDecayWithHold(1, 2, 0, 2), [0, 0.5, 1, 0]),
    (s.ExponentialDecayWithBurnin(1, 2, 0.5, 0.1, 1, 0.3), [0.3, 1, 1, 0.5, 0.5, 0.3]),
    (s.ExponentialDecayWithBurnin(1, 2, 0.25, 0, 1, staircase=False), [1, 1, 0.5, 0.25]),
    (s.PowerDecay(6, -1), [6, 6, 3, 2]),
    (s.PowerAndLinearDecay(6, 4, -1, 0.5, 1), [6, 6, 6, 3, 1, 0, 0]),
    (s.PowerDecayWithOffset(6, -1, 1, 4), [4, 4, 4, 3, 2]),
    (s.StepCosineDecayWithOffset([0, 2, 5], [0, 1, 0.2], 1), [0.5, 0, 0.5, 1, 0.8, 0.4, 0.2, 0.2]),
    (s.TriangularCyclicalLearningRate(0, 1, 2), [0, 0.5, 1, 0.5, 0, 0.5]),
    (s.Triangular2CyclicalLearningRate(0, 1, 1), [0, 1, 0, 0.5]),
    (s.ExponentialCyclicalLearningRate(0, 1, 1, gamma=0.5), [0, 0.5, 0, 0.125]),
    (s.CyclicalLearningRate(0, 1, 1, reciprocal), [0, 1, 0, 0.5, 0, 1 / 3]),
    (s.OneCycle(1, 6, 0.5, 5, 2, "linear"), [0.2, 0.6, 1, 0.7, 0.4, 0.1, 0.1]),
    (s.WarmupStableDecay(1, 2, 1, 2, 0.2), [0, 0.5, 1, 1, 0.6, 0.2, 0.2]),
    (s.WarmupCosine(1, 5, 0.4, 0.2), [0, 0.5, 1, 0.8, 0.4, 0.2, 0.2]),
    (s.WarmupLinear(1, 4, 2, 0.2), [0, 0.5, 1, 0.6, 0.2, 0.2]),
    (s.LinearSignDecay(2), [1, 0.5, 0, 0]),
    (s.CosineSignDecay(3), [1, 0.75, 0.25, 0, 0]),
    (s.RestartSignDecay(6, 2), [1, 0.75, 0.25, 1, 0.75, 0.25, 0]),
]


def test_every_schedule_has_a_case():
    ours = {name for name in s.__all__ if getattr(s, name).__module__.startswith("talweg")}
    assert {type(schedule).__name__ for schedule, _ in CASES} == ours - {"plot"}


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize(("schedule", "expected"), CASES, ids=[type(c[0]).__name__ for c in CASES])
def test_values_plain_and_compiled_after_a_round_trip(schedule, expected):
    assert_close([schedule(step) for step in range(len(expected))], expected)
    stored = json.loads(json.dumps(keras.optimizers.schedules.serialize(schedule)))
    weight = variable(0.0)
    apply = compiled_apply(SGD(keras.optimizers.schedules.deserialize(stored)), [weight])
    for total in np.cumsum(expected):
        apply([tensor(-1)])
        assert_close([weight], [total])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("path", sorted(REFERENCE.glob("schedule_*")), ids=lambda path: path.stem)
def test_recording(path, dtype, request):
    if dtype == "float64":
        request.getfixturevalue("float64")
    case = json.loads(path.read_text())
    arguments = case["kwargs"] | ({"scale_fn": reciprocal} if "scale_fn" in case["kwargs"] else {})
    schedule = getattr(s, case["source"]["class"])(**arguments)
    tolerance = case["atol"] if dtype == "float64" else 1e-8
    assert_close([schedule(step) for step in range(41)], case["values"], tolerance, rtol=0)


@pytest.mark.backend("torch")
@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("curve", ["cosine", "linear"])
def test_one_cycle_equals_that_of_torch(curve):
    import torch

    peer = torch.optim.lr_scheduler.OneCycleLR(
        torch.optim.SGD([torch.zeros(1)]), 0.5, 23, anneal_strategy=curve.removesuffix("ine")
    )
    for step in range(23):
        assert_close([s.OneCycle(0.5, 23, curve=curve)(step)], peer.get_last_lr(), atol=1e-7)
        peer.step()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: s.Join([1, 2, 3], [4, 4]), r"increasing. Received: boundaries=\[4, 4\]"),
        (lambda: s.Join([1], [4]), r"a list of 2.*schedules=\[1\]"),
        (lambda: s.LinearWarmup("cosine", 4), "schedule='cosine'"),
        (lambda: s.LinearWarmup(1, -1), "warmup_steps=-1"),
        (lambda: s.OneCycle(1, 5, curve="cos"), "'cosine'. Received: curve='cos'"),
        (lambda: s.CosineDecayWithHold(1, 5, 0, 6), "total_steps=5"),
        (lambda: s.PowerDecay(math.nan), "initial_learning_rate=nan"),
        (lambda: s.plot(falling(), 0), "steps=0"),
    ],
)
def test_a_bad_argument_is_named_and_quoted(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_plot():
    line = s.plot(falling(), 4).lines[0]
    assert_close(line.get_data(), [range(5), [1, 0.9, 0.8, 0.7, 0.6]])
