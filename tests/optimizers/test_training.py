"""Every optimizer under `fit`, in custom loops, and through saving."""

import json
import pickle

import keras
import pytest

from support.arrays import BACKEND, assert_close, assert_identical, snapshot, tensor
from support.catalogue import ALL, ALL_UNDER_FIT, each_in_full
from support.models import data, fit, small_model
from support.streams import gradients, initial_variables, run


def custom_loop(model):
    """The batches of `fit`, in the loop that the back end's users write."""
    optimizer, variables = model.optimizer, model.trainable_variables
    optimizer.build(variables)
    x, y = data()
    batches = [(tensor(x[i : i + 4], "int32"), tensor(y[i : i + 4])) for i in range(0, len(x), 4)]

    def mse(prediction, target):
        return keras.ops.mean(keras.ops.square(prediction - target))

    if BACKEND == "jax":
        import jax

        @jax.jit
        def step(weights, state, ids, target):
            def loss(weights):
                with keras.StatelessScope(list(zip(optimizer.variables, state, strict=True))):
                    scale = optimizer.scale_loss(1.0)
                return scale * mse(model.stateless_call(weights, [], ids)[0], target)

            return optimizer.stateless_apply(state, jax.grad(loss)(weights), weights)

        weights, state = [v.value for v in variables], [v.value for v in optimizer.variables]
        for batch in batches:
            weights, state = step(weights, state, *batch)
        return weights
    for ids, target in batches:
        if BACKEND == "tensorflow":
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = optimizer.scale_loss(mse(model(ids), target))
            optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        else:
            model.zero_grad()
            optimizer.scale_loss(mse(model(ids), target)).backward()
            optimizer.apply([v.value.grad for v in variables])
    return snapshot(variables)


@each_in_full(ALL_UNDER_FIT)
@pytest.mark.in_turn
def test_every_way_to_train_gives_the_same_weights(make):
    expected = fit(small_model(make(lazy=True), keras.layers.Embedding, run_eagerly=True))
    assert_close(fit(small_model(make(lazy=True), steps_per_execution=3)), expected)
    assert_close(custom_loop(small_model(make(lazy=True))), expected)


@pytest.mark.backend("jax", "torch")  # Keras has no `stateless_apply` on TensorFlow
@each_in_full(ALL)
@pytest.mark.in_turn
def test_stateless_apply_equals_apply_and_changes_nothing(make):
    optimizer, variables = make(lazy=True), initial_variables()
    optimizer.build(variables)
    before = snapshot(variables + optimizer.variables)
    weights, state = [v.value for v in variables], [v.value for v in optimizer.variables]
    for step in gradients(steps=7):
        weights, state = optimizer.stateless_apply(state, step, weights)
    assert_identical(variables + optimizer.variables, before)
    assert_close(weights, run(make(lazy=True)))


@each_in_full(ALL)
@pytest.mark.in_turn
def test_config_round_trip(make):
    def schedule():
        return keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)

    optimizer = make(learning_rate=schedule(), lazy="emb", clipnorm=0.5, weight_decay=0.1)
    stored = json.loads(json.dumps(keras.optimizers.serialize(optimizer)))
    copy = keras.optimizers.deserialize(stored)
    assert type(copy) is type(optimizer)
    assert stored["registered_name"] == f"talweg>{type(optimizer).__name__}"
    assert copy.get_config() == optimizer.get_config()
    assert_identical(run(copy, steps=3), run(optimizer, steps=3))


@each_in_full(ALL_UNDER_FIT)
@pytest.mark.in_turn
def test_saving_and_loading_midway_changes_nothing(make, tmp_path):
    def new_model():
        return small_model(make(lazy=True, gradient_accumulation_steps=2), run_eagerly=True)

    def train(model, seed):
        x, y = data(20, seed)
        for start in range(0, 20, 4):  # an odd number, to stop between two micro-batches
            model.train_on_batch(x[start : start + 4], y[start : start + 4])
        return snapshot(model.weights + model.optimizer.variables)

    unbroken = new_model()
    train(unbroken, seed=1)
    unbroken.save(tmp_path / "model.keras")
    unbroken.save_weights(tmp_path / "model.weights.h5")
    expected = train(unbroken, seed=2)

    assert_identical(train(keras.saving.load_model(tmp_path / "model.keras"), seed=2), expected)
    fresh = new_model()  # its optimizer is not built yet, which only Keras's scaler needs
    if type(fresh.optimizer) is keras.optimizers.LossScaleOptimizer:
        fresh.optimizer.build(fresh.trainable_variables)
    fresh.load_weights(tmp_path / "model.weights.h5")
    assert_identical(train(fresh, seed=2), expected)


@each_in_full(ALL)
@pytest.mark.in_turn
def test_pickling_keeps_the_state(make):
    optimizer = make(lazy=True)
    run(optimizer, steps=3)
    copy = pickle.loads(pickle.dumps(optimizer))
    copy.build(initial_variables())
    assert_identical(copy.variables, optimizer.variables)
