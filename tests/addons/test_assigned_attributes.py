"""Addons read its attributes at each step, so one that is assigned takes effect, or raises."""

import copy

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_close, compiled_apply, snapshot, tensor, variable
from talweg.addons import optimizers as o

extend = o.extend_with_decoupled_weight_decay
DECAYING = {
    "AdamW": lambda: o.AdamW(0.5),
    "SGDW": lambda: o.SGDW(0.5),
    "extended Keras": lambda: extend(keras.optimizers.SGD)(0.5),
    "extended talweg": lambda: extend(talweg.optimizers.Lion)(0.5),
    "Garden": lambda: talweg.optimizers.AdamWeightDecay(1.0, weight_decay_rate=0.5),
}


@pytest.mark.parametrize("make", DECAYING.values(), ids=DECAYING)
def test_exclusions_before_and_between_steps(make):
    def step():
        optimizer.apply_gradients((tensor([0.0]), weight) for weight in weights)

    optimizer, weights = make(), [variable([1.0], "bias"), variable([1.0], "kernel")]
    optimizer.exclude_from_weight_decay = ["bias"]
    step()
    assert_close(weights, [[1.0], [0.5]])
    optimizer.exclude_from_weight_decay.append("kernel")
    step()
    assert copy.deepcopy(optimizer).exclude_from_weight_decay == ["bias", "kernel"]
    optimizer.exclude_from_weight_decay = None
    step()
    assert_close(weights, [[0.5], [0.25]])
    with pytest.raises(ValueError, match=r"exclude_from_weight_decay=\['\('\]"):
        optimizer.exclude_from_weight_decay = ["("]


@pytest.mark.parametrize("make", DECAYING.values(), ids=DECAYING)
def test_it_is_still_the_method_of_keras_3(make):
    optimizer, weights = make(), [variable([1.0], "bias"), variable([1.0], "kernel")]
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    optimizer.apply([tensor([0.0])] * 2, weights)
    assert_close(weights, [[1.0], [0.5]])


@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.parametrize("name", ["AdamW", "extended Keras"])
def test_exclusions_reach_a_compiled_step(name):
    optimizer, bias = DECAYING[name](), variable([1.0], "bias")
    apply = compiled_apply(optimizer, [bias], xla=False)
    apply([tensor([0.0])])
    optimizer.exclude_from_weight_decay = ["bias"]
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match=r"`exclude_from_weight_decay=.*'bias'.*` was set"):
            apply([tensor([0.0])])
        apply = compiled_apply(optimizer, [bias], xla=False)
    apply([tensor([0.0])])
    assert_close([bias], [[0.5]])


def sgd():
    return o.SGDW(0.0, 0.5)


# Each class with its fixed arguments, and the attributes that Addons 0.23 read within a step.
READ_AT_EACH_STEP = [
    (lambda **k: o.AdamW(**{"weight_decay": 0.125} | k), {"epsilon": 0.5, "decay": 0.5}),
    (lambda **k: o.SGDW(0.0, 0.5, 0.5, **k), {"nesterov": True, "clipvalue": 0.5, "clipnorm": 0.5}),
    (
        lambda **k: o.LAMB(0.5, weight_decay=0.5, **k),
        {
            "exclude_from_weight_decay": ["ker"],
            "exclude_from_layer_adaptation": "ker",
            "epsilon": 1,
        },
    ),
    (
        lambda **k: o.RectifiedAdam(0.5, beta_2=0.5, **{"total_steps": 8} | k),
        {"min_lr": 0.25, "total_steps": 2, "warmup_proportion": 0.5, "weight_decay": 0.5},
    ),
    (lambda **k: o.AdaBelief(0.5, **k), {"rectify": False}),
    (lambda **k: o.NovoGrad(0.5, **k), {"grad_averaging": True, "weight_decay": 0.5}),
    (lambda **k: o.Yogi(0.5, **k), {"_activation": "tanh", "l1_regularization_strength": 0.5}),
    (lambda **k: o.ConditionalGradient(0.5, **k), {"ord": "nuclear", "lambda_": 0.5}),
    (o.COCOB, {"alpha": 2.0}),
    (lambda **k: o.Lookahead(sgd(), **{"sync_period": 2} | k), {"sync_period": 3}),
    (
        lambda **k: o.MovingAverage(sgd(), **k),
        {"_start_step": 2, "_dynamic_decay": True, "_num_updates": 1, "average_decay": 0.5},
    ),
    (lambda **k: o.SWA(sgd(), **k), {"average_period": 1, "start_averaging": 1}),
]


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "name", "value"),
    [(make, *each) for make, values in READ_AT_EACH_STEP for each in values.items()],
)
def test_an_assignment_is_as_good_as_the_argument(make, name, value):
    def trained(optimizer, assigned):
        weight = variable([[1.0, 2.0], [3.0, -1.0]], "kernel")
        optimizer.build([weight])
        for each in assigned.items():
            setattr(optimizer, *each)
        for step in range(3):
            optimizer.apply([tensor([[1.0, -0.5], [0.25, step]])], [weight])
        return snapshot([weight, *getattr(optimizer, "averages", list)()])

    expected = trained(make(**{name.removeprefix("_"): value}), {})
    assert not np.allclose(trained(make(), {}), expected, rtol=1e-4)
    assert_close(trained(make(), {name: value}), expected)


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "name", "cure"),
    [
        (lambda: o.Lookahead(o.AdamW(0.5)), "exclude_from_weight_decay", "inner_optimizer"),
        (o.LAMB, "gradient_transformers", "Transformed"),
        (o.LAMB, "gradient_aggregator", "always summed"),
    ],
)
def test_what_cannot_take_effect_is_refused(make, name, cure):
    with pytest.raises(AttributeError, match=rf"{cure}.*{name}=\['bias'\]"):
        setattr(make(), name, ["bias"])
