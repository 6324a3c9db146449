"""Real files against the values that the original builders gave for them."""

import json
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest
import yaml

import talweg
from support.arrays import assert_close, snapshot, tensor, to_numpy, variable
from support.catalogue import cases
from support.models import batch_norm_model, fit
from support.streams import gradients, initial_variables, run
from talweg.config import ConfigError, build_detection_optimizer, load
from talweg.config.explaining import as_yaml
from talweg.optimizers import LAMB, AdamWeightDecay, ExponentialMovingAverage
from talweg.wrappers.nesting import unwrapped

TESTS = Path(__file__).parents[1]
REAL = TESTS.parents[1] / "shared" / "configs"
CASES = json.loads((TESTS / "data" / "expected-synthetic.json").read_text())
if REAL.is_dir():
    recorded = json.loads((REAL / "expected.json").read_text())
    CASES |= {name: case | {"config": REAL / name} for name, case in recorded.items()}
needs_real_files = pytest.mark.skipif(not REAL.is_dir(), reason="the real files are not here")


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.filterwarnings("ignore:In `exclude_from.* matches none")  # of the one weight here
def test_the_recorded_rates_settings_and_a_descent(case):
    factory = load(case["config"])
    schedule, optimizer = factory.build_learning_rate(), factory.build_optimizer()
    steps, rates = zip(*case["learning_rates"], strict=True)
    rates = [case["schedule"]["values"][-1] if rate is None else rate for rate in rates]
    assert_close([[float(schedule(s)) for s in steps]], [rates], atol=1e-5 * max(rates), rtol=0)
    assert isinstance(optimizer, ExponentialMovingAverage) == bool(case["ema"])
    assert {name: getattr(optimizer, name) for name in case["ema"] or ()} == (case["ema"] or {})
    *_, inner = unwrapped(optimizer)
    if case["format"] == "garden":
        fields = factory.to_dict()["optimizer"][case["optimizer_type"]]
        for name, value in case["optimizer"].items():
            assert fields[name] in (value, [value]), name
            if isinstance(value, float) and name not in ("learning_rate", "decay"):
                assert getattr(inner, name) == value, name
    else:
        old = case["tf2_keras_optimizer"]
        assert type(inner).__name__.endswith(old["class"].removeprefix("legacy."))
        old = old | ({"rho": old["decay"]} if "rho" in old else {})
        for name in old.keys() - {"class", "decay"}:
            assert getattr(inner, name) == pytest.approx(old[name], rel=1e-6), name
        assert inner.global_clipnorm == (case["gradient_clipping_by_norm"] or None)
    if isinstance(case["config"], Path):
        assert factory.train_steps == (case["train_steps"] or None)
    assert load(json.loads(json.dumps(factory.to_dict()))) == factory
    assert load(yaml.safe_load(as_yaml(factory.to_dict()))) == factory

    weight = variable([0.0625, -0.0625], "kernel")
    optimizer.build([weight])
    inner.variables[0].assign(steps[np.argmax(rates)])  # past the warm-up
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "With trainable_weights_only")
        optimizer.apply([tensor([1, -1])], [weight])
    assert to_numpy(weight)[0] < 0.0625 and to_numpy(weight)[1] > -0.0625  # noqa: PT018


def one_case_of_each_kind():
    kinds = {(c["optimizer_type"], str(c["ema"]).count("False")): n for n, c in CASES.items()}
    return sorted(kinds.values())


@pytest.mark.parametrize("name", cases(one_case_of_each_kind(), quick=one_case_of_each_kind()[:2]))
@pytest.mark.filterwarnings("ignore:In `exclude_from.* matches none")  # meant for other models
@pytest.mark.in_turn
def test_it_trains_a_model_and_saves(name, tmp_path):
    factory = load(CASES[name]["config"])
    model = batch_norm_model(factory.build_optimizer())
    before = snapshot(model.weights)
    has_average = factory.to_dict()["ema"] is not None
    after = fit(model, callbacks=[talweg.callbacks.UseAverages()] * has_average)
    assert np.isfinite(after[0]).all()
    assert np.any(after[-1] != before[-1])
    model.save(tmp_path / "model.keras")
    assert int(keras.saving.load_model(tmp_path / "model.keras").optimizer.iterations.numpy()) == 6


@needs_real_files
@pytest.mark.parametrize(
    ("name", "missing"),
    [
        ("imagenet_mobilenetv1_tpu", ["optimizer.type"]),
        ("movinet_a0_gpu", ["learning_rate.type", "warmup.type"]),
        ("vc_vmae_vit3d_k400", ["learning_rate.type", "warmup.type"]),
    ],
)
def test_a_partial_file_needs_defaults(name, missing):
    path = REAL / "garden-partial" / f"{name}.yaml"
    with pytest.raises(ConfigError, match="`defaults`") as error:
        load(path)
    assert [".".join(p.path[2:]) for p in error.value.problems if p.path] == missing
    types = {"optimizer": "rmsprop", "learning_rate": "cosine", "warmup": "linear"}
    factory = load(path, {key: {"type": name} for key, name in types.items()})
    assert float(factory.build_learning_rate()(0)) == 0 < float(factory.build_learning_rate()(9))


def built(kind, rate=0.125, **fields):
    block = {"optimizer": {"type": kind, kind: fields}, "learning_rate": {"type": "constant"}}
    return load(block, overrides=f"learning_rate.constant.learning_rate={rate}").build_optimizer()


def sgd_step(s, g, t):
    s["u"] = 0.5 * s.get("u", 0) + 0.125 / (1 + 0.25 * (t - 1)) * g
    return s["u"]


def rmsprop_step(s, g, t):
    s["r"] = 0.9 * s.get("r", 0) + 0.1 * g * g
    return 0.125 * g / (np.sqrt(s["r"]) + 0.5)


def rmsprop_momentum_step(s, g, t):
    s["r"] = 0.9 * s.get("r", 0) + 0.1 * g * g
    s["u"] = 0.5 * s.get("u", 0) + 0.125 * g / np.sqrt(s["r"] + 0.5)
    return s["u"]


def adagrad_step(s, g, t):
    s["a"] = s.get("a", 0.1) + g * g
    return 0.125 * g / (np.sqrt(s["a"]) + 0.5)


def doubly_clipped_step(s, g, t):
    g = np.clip(g, -0.5, 0.5)
    return 0.125 * g / max(1, np.linalg.norm(g) / 0.75)


@pytest.mark.parametrize(
    ("kind", "fields", "change"),
    [
        ("sgd", {"momentum": 0.5, "decay": 0.25}, sgd_step),
        ("sgd", {"clipvalue": 0.5, "clipnorm": 0.75}, doubly_clipped_step),
        ("rmsprop", {"epsilon": 0.5}, rmsprop_step),
        ("rmsprop", {"epsilon": 0.5, "momentum": 0.5}, rmsprop_momentum_step),
        ("adagrad", {"epsilon": 0.5}, adagrad_step),
    ],
)
def test_the_legacy_rules(kind, fields, change):
    weights, states = snapshot(initial_variables()), [{}, {}]
    for t, step in enumerate(gradients("dense", steps=7), start=1):
        for weight, state, gradient in zip(weights, states, snapshot(step), strict=True):
            weight -= change(state, gradient, t)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(built(kind, **fields)))
    assert_close(run(optimizer, "dense"), weights)


def test_name_patterns_match_the_path():
    weights = []
    for layer, name in [
        ("layer_norm", "gamma"),
        ("dense", "bias"),
        ("dense", "kernel"),
        ("x", "y"),
    ]:
        with keras.name_scope(layer):
            weights.append(variable([1.0], name))
    optimizer = AdamWeightDecay(
        0.5,
        weight_decay_rate=0.5,
        exclude_from_weight_decay=["layer_norm", "^dense/"],
        include_in_weight_decay=".*kernel:0$",
    )
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    copy.apply([tensor([0.0])] * 4, weights)
    assert_close(weights, [[1], [1], [0.75], [0.75]])


def test_an_empty_adaptation_list_takes_the_decay_exclusions():
    def final(**lists):
        return run(LAMB(0.125, exclude_from_weight_decay=["bias"], **lists), "dense")

    assert_close(
        final(exclude_from_layer_adaptation=[]), final(exclude_from_layer_adaptation="bias")
    )
    assert np.all(final()[1] != final(exclude_from_layer_adaptation=["none"])[1])


@pytest.mark.parametrize(
    "start", [150, np.int64(150), lambda: variable(150, dtype="int32", trainable=False)]
)
def test_global_step_is_where_the_schedule_starts(start):
    case = CASES["detection:exponential_burnin"]
    optimizer, (schedule,) = build_detection_optimizer(
        case["config"], start() if callable(start) else start
    )
    rates = dict(case["learning_rates"])
    assert_close([optimizer.learning_rate, schedule(100)], [rates[150], rates[250]])
    with pytest.raises(ValueError, match="global_step=-1"):
        build_detection_optimizer(case["config"], -1)
