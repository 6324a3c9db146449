"""Keras's base options on the lazy path, and bad arguments."""

import inspect
import re

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import RULES, each, in_full
from support.models import fit, small_model
from support.streams import gradients, initial_variables, run
from talweg import Rows, TalwegWarning
from talweg.optimizers import MAMGD, SGD, Adam, AdamW, LazyAdam, RMSprop


def halving():
    return keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", [False, in_full(True, on=["tensorflow", "torch"])])
@pytest.mark.full("jax")
def test_accumulating_three_batches_of_4_equals_one_of_12(jit_compile):
    options = {"weight_decay": 0.1, "clipnorm": 0.5, "use_ema": True, "ema_momentum": 0.5}
    small = LazyAdam(halving(), gradient_accumulation_steps=3, **options)
    large = LazyAdam(halving(), **options)
    assert_close(
        fit(small_model(small, jit_compile=jit_compile), 36, batch_size=4),
        fit(small_model(large), 36, batch_size=12),
    )
    assert_close([small.iterations, small.learning_rate], [3, 0.0125])


def test_accumulating_one_batch_is_no_accumulation():
    single, plain = LazyAdam(0.1, gradient_accumulation_steps=1), LazyAdam(0.1)
    assert_identical(run(single) + single.variables, run(plain) + plain.variables)


def test_accumulation_keeps_a_gradient_that_the_last_batch_lacks():
    variables = [variable([1.0], name) for name in ("always", "early", "never")]
    optimizer = SGD(1, weight_decay=0.5, gradient_accumulation_steps=2)
    for early in (tensor([0.5]), None):
        with pytest.warns(UserWarning, match="never"):
            optimizer.apply([tensor([0.5]), early, None], variables)
    assert_identical(variables, [[0.0], [0.25], [1.0]])


def test_a_variable_without_gradient_is_left_alone():
    variables, optimizer = initial_variables(), LazyAdam(weight_decay=0.5)
    before = snapshot(variables)
    with pytest.warns(UserWarning, match="Gradients do not exist.*embeddings"):
        optimizer.apply([None, tensor([1, 1, 1])], variables)
    assert_identical(variables[:1], before[:1])
    with pytest.raises(ValueError, match="No gradients provided"):
        optimizer.apply([None, None], variables)


def test_constraints_hold_for_every_row():
    table = variable([[0.5], [-1.0], [1.0]])
    table.constraint = keras.constraints.NonNeg()
    SGD(1, lazy=True).apply([Rows([0], [[1.0]])], [table])
    assert_identical([table], [[[0], [0], [1]]])


def test_use_ema_averages_untouched_rows_too():
    table, optimizer = variable([[0.0], [0.0]]), SGD(1, lazy=True, use_ema=True, ema_momentum=0.5)
    for row in (0, 0, 1):
        optimizer.apply([Rows([row], [[-1.0]])], [table])
    optimizer.finalize_variable_values([table])
    assert_identical([table], [[[1.75], [0.5]]])


def test_keras_can_swap_in_the_ema():
    def train(cls):
        model = small_model(cls(0.1, use_ema=True, ema_momentum=0.5))
        return fit(model, epochs=2, callbacks=[keras.callbacks.SwapEMAWeights(swap_on_epoch=True)])

    assert_close(train(SGD), train(keras.optimizers.SGD))


@pytest.mark.parametrize("by", ["var_names", "var_list"])
@pytest.mark.full("tensorflow")
def test_decay_exclusions_hold_and_survive_saving(by, tmp_path):
    def new_model(optimizer):
        model = small_model(optimizer)
        optimizer.exclude_from_weight_decay(
            **{by: ["kernel"] if by == "var_names" else [model.get_layer("head").kernel]}
        )
        return model

    model = new_model(SGD(0.1, weight_decay=2.0))
    theirs = new_model(keras.optimizers.SGD(0.1, weight_decay=2.0))
    assert_close(fit(model), fit(theirs))
    model.save(tmp_path / "model.keras")
    assert_close(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(theirs))


@pytest.mark.parametrize("steps", [None, 2])
def test_float8_scales_are_overwritten_as_in_keras(steps):
    def train(cls):
        variables = initial_variables()
        variables[1].overwrite_with_gradient = True
        optimizer = cls(gradient_accumulation_steps=steps, global_clipnorm=1.0)
        for step in gradients("dense", steps=4):
            optimizer.apply(step, variables)
        return variables

    assert_close(train(Adam), train(keras.optimizers.Adam))


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", [False, in_full(True, on=["tensorflow", "torch"])])
def test_inside_the_loss_scale_optimizer_of_keras(jit_compile):
    scaled = keras.optimizers.LossScaleOptimizer(LazyAdam(0.1, clipnorm=0.5))
    expected = fit(small_model(LazyAdam(0.1, clipnorm=0.5)))
    assert_close(fit(small_model(scaled, jit_compile=jit_compile)), expected)


def test_a_step_that_loss_scaling_skips_does_not_count():
    optimizer = keras.optimizers.LossScaleOptimizer(LazyAdam(halving()))
    table = variable([[1.0]])
    apply = compiled_apply(optimizer, [table], xla=False)
    apply([tensor([[np.inf]])])
    apply([tensor([[1e4]])])
    assert_close([table, optimizer.iterations], [[[0.9]], 1])


def test_loss_scale_factor_changes_no_number():
    scaled = fit(small_model(SGD(0.1, lazy=True, loss_scale_factor=64)))
    assert_close(scaled, fit(small_model(SGD(0.1, lazy=True))))


def test_the_rate_may_be_an_integer_or_a_function_and_can_be_set():
    for rate in (2, np.float32(2), lambda: 2.0):
        weight = variable([0.0])
        SGD(rate).apply([tensor([1.0])], [weight])
        assert_identical([weight], [[-2.0]])
    model = small_model(LazyAdam(0.1))
    before = fit(model)
    model.optimizer.learning_rate = 0
    assert_identical(fit(model), before)


@pytest.mark.parametrize("value", [-1, float("nan"), float("inf"), "0.5", [0.5]])
@each(RULES)
@pytest.mark.once
def test_every_hyper_parameter_is_checked(make, value):
    for name in list(inspect.signature(make.func.__init__).parameters)[1:]:
        is_pattern = value == "0.5" and name.startswith(("exclude_", "include_"))
        if name in ("options", "arguments", "keywords", "name") or is_pattern:
            continue
        bad = 1 if (name, value) == ("learning_rate_power", -1) else value  # it is 0 or less
        with pytest.raises(ValueError, match=re.escape(f"{name}={bad!r}")):
            make(**{name: bad})


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (Adam, "beta_1", 1.0),
        (Adam, "learning_rate", None),
        (Adam, "learning_rate", True),
        (Adam, "lazy", "("),
        (Adam, "lazy", ""),
        (Adam, "lazy", 1),
        (Adam, "clipnorm", 0),
        (Adam, "clipvalue", -1.0),
        (Adam, "weight_decay", -0.1),
        (Adam, "ema_momentum", 2),
        (Adam, "loss_scale_factor", 0),
        (Adam, "gradient_accumulation_steps", 2.5),
        (Adam, "gradient_accumulation_steps", 0),
        (AdamW, "weight_decay", None),
        (SGD, "momentum", 1.5),
    ],
)
def test_a_bad_option_is_named_and_quoted(cls, name, value):
    with pytest.raises(ValueError, match=re.escape(f"{name}={value!r}")):
        cls(**{name: value})


def test_an_unknown_option_is_refused():
    with pytest.raises(ValueError, match="beta1"):
        Adam(beta1=0.5)


def test_gradients_and_variables_must_match():
    variables, optimizer = initial_variables(), Adam()
    step = next(gradients("dense"))
    with pytest.raises(ValueError, match="first call"):
        optimizer.apply(step)
    with pytest.raises(ValueError, match="1 gradients for 2 variables"):
        optimizer.apply(step[:1], variables)
    with pytest.raises(ValueError, match="must be a list"):
        optimizer.apply(Rows([0], [[1.0]]), variables)
    optimizer.apply(step, variables)
    with pytest.raises(ValueError, match="Unknown variable: 'stranger'"):
        optimizer.apply(step[1:], [variable([0, 0, 0], "stranger")])
    with pytest.raises(ValueError, match="two gradients"):
        optimizer.apply([step[1], step[1]], [variables[1], variables[1]])


@pytest.mark.parametrize(
    ("name", "arguments"), [("Adam", {"amsgrad": True}), ("RMSprop", {"momentum": 0.5})]
)
def test_state_saved_by_keras_loads(name, arguments, tmp_path):
    def new_model(package):
        return small_model(getattr(package.optimizers, name)(0.01, **arguments))

    theirs, ours = new_model(keras), new_model(talweg)
    fit(theirs)
    theirs.save_weights(tmp_path / "model.weights.h5")
    ours.load_weights(tmp_path / "model.weights.h5")
    ours.optimizer.build(ours.trainable_variables)
    assert_identical(ours.optimizer.variables, theirs.optimizer.variables)


def test_state_that_does_not_fit_is_reported(tmp_path):
    model, other = small_model(Adam()), small_model(RMSprop())
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    other.load_weights(tmp_path / "model.weights.h5")
    with pytest.warns(TalwegWarning, match="it has 8 variables, and the optimizer has 5"):
        other.optimizer.build(other.trainable_variables)


def test_a_model_saved_before_training_loads_quietly(tmp_path):
    model = small_model(LazyAdam(0.1))
    model.save(tmp_path / "model.keras")
    assert_identical(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(model))


@pytest.mark.backend("tensorflow")
def test_plain_tensorflow_variables_and_checkpoints(tmp_path):
    import tensorflow as tf

    def setup():
        table, optimizer = tf.Variable(np.ones((3, 1), "float32"), name="embeddings"), LazyAdam(0.1)
        optimizer.build([table])
        return table, optimizer, tf.train.Checkpoint(table=table, optimizer=optimizer)

    table, optimizer, checkpoint = setup()
    optimizer.apply([tf.IndexedSlices(tf.ones((2, 1)), tf.constant([1, 1]))], [table])
    assert_close([table], [[[1], [0.9], [1]]])
    _, restored, other = setup()
    other.restore(checkpoint.save(tmp_path / "checkpoint"))
    assert_identical(restored.variables, optimizer.variables)


def test_mamgd_gives_table_1_of_its_paper():
    x, optimizer, losses = variable(2.0, "x"), MAMGD(0.1, k=2.381), []
    for _ in range(16):
        optimizer.apply([2 * x - 1], [x])
        losses.append((float(x.numpy()) - 0.5) ** 2)
    published = [1.959703, 1.439806, 0.999839, 0.639871, 0.359903, 0.159935, 0.039968, 0]
    np.testing.assert_allclose(losses[1::2], published, atol=2e-6, rtol=0)


def test_the_secant_of_mamgd_starts_at_zero_stays_finite_and_costs_two_slots():
    plain, curved = MAMGD(0.1), MAMGD(0.1, curvature=True)
    assert_identical(run(curved, steps=1), run(plain, steps=1))
    assert len(curved.variables) == len(plain.variables) + 2 * 2
    weight, optimizer = variable([1.0, 1.0]), MAMGD(0, epsilon=0, curvature=True)
    for gradient in ([1, 1], [1, 2]):  # the secant is 0 / 0 and 1 / 0
        optimizer.apply([tensor(gradient)], [weight])
    assert_identical([weight], [[1, 1]])


def test_centered_rmsprop_survives_a_steady_gradient():
    weight, optimizer = variable(np.zeros(64)), RMSprop(rho=0.5, centered=True)
    for _ in range(40):
        optimizer.apply([tensor(np.linspace(3, 90, 64))], [weight])
    assert np.isfinite(weight.numpy()).all()
