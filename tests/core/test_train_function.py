"""A changed setting has the step of its own model traced anew, and nothing else."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, tensor
from support.catalogue import in_full
from talweg.callbacks import LogOptimizer, RunLength
from talweg.optimizers import SGD, Monitored, SkipNonFinite

pytestmark = [pytest.mark.backend("jax"), pytest.mark.stack]
ONES = np.ones((2, 1), "float32")


def new_model(optimizer, cls=keras.Model, **arguments):
    """The gradient of its one weight is always 1."""
    x = keras.Input((1,))
    model = cls(x, keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")(x))
    model.compile(optimizer, lambda _, y: y, **arguments)
    return model


def fit(model, *callbacks, epochs=1):
    return model.fit(ONES, ONES, 1, epochs, verbose=0, callbacks=list(callbacks)).history


@pytest.fixture
def bystander():
    """Calls a jitted function that has nothing to do with talweg; returns its count of traces."""
    import jax

    traces = []
    function = jax.jit(lambda x: traces.append(None) or x + 1)

    def call():
        function(tensor(1.0))
        return len(traces)

    call()
    return call


class Clipping(keras.callbacks.Callback):
    def __init__(self, optimizer):
        self.optimizer, self.limits = optimizer, iter([1.0, 1.0, 0.5, 0.5, 0.25, 0.25])

    def on_train_batch_begin(self, batch, logs=None):
        self.optimizer.clipvalue = next(self.limits)


@pytest.mark.parametrize("at_once", [1, in_full(2)])
def test_within_fit_and_beside_the_logs(at_once, bystander):
    inner = SGD(1.0, clipvalue=1.0)
    model = new_model(Monitored(SkipNonFinite(inner)), steps_per_execution=at_once)
    history = fit(model, LogOptimizer(), Clipping(inner), epochs=3)
    assert_close(model.weights, [[[-3.5 if at_once == 1 else -5.0]]])
    assert (history["gradient_norm"], bystander()) == ([1.0] * 3, 1)


def test_between_calls_and_across_compile(bystander):
    model = new_model(optimizer := SGD(1.0, clipvalue=1.0))
    fit(model)
    kept = model.train_function  # so that JAX keeps its trace too
    model.compile(optimizer, model.loss)
    optimizer.clipvalue = 0.5
    model.train_on_batch(ONES, ONES)
    optimizer.clipvalue = 0.25
    fit(model)
    assert_close(model.weights, [[[-3.0]]])
    assert (model.train_function is not kept, bystander()) == (True, 1)


def test_after_each_fit_with_run_length(bystander):
    model = new_model(SGD(talweg.schedules.WarmupLinear(1.0, warmup=0)))
    for epochs in (1, 2):
        fit(model, RunLength(), epochs=epochs)
    assert_close(model.weights, [[[-(1 + 0.5) - (1 + 0.75 + 0.5 + 0.25)]]])
    assert bystander() == 1


@pytest.mark.parametrize("jitted", ["stateless_apply", "train_step"])
def test_a_function_that_the_user_has_jitted_is_not_left_behind(jitted):
    import jax

    class Own(keras.Model):
        def train_step(self, state, data):
            weights, others, slots, metrics = state
            weights, slots = apply(slots, [tensor([[1.0]])], weights)
            return {}, (weights, others, slots, metrics)

        def make_train_function(self, force=False):
            super().make_train_function(force)
            if jitted == "train_step":
                self.train_function = lambda state, batches: step(state, next(batches))

    model = new_model(optimizer := SGD(1.0, clipvalue=1.0), Own)
    step, apply = jax.jit(model.train_step), optimizer.stateless_apply
    if jitted == "stateless_apply":
        apply = jax.jit(apply)
    fit(model, Clipping(optimizer), epochs=2)
    assert_close(model.weights, [[[-3.0]]])
