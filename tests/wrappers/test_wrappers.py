"""What every wrapper forwards, and the wrappers that do not average."""

from functools import partial

import h5py
import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import NESTED, WRAPPER_NAMES, in_full, wrap
from support.models import data, fit, small_model
from support.processes import run_python
from support.streams import gradients, initial_variables, run
from talweg import Rows
from talweg.layers import SparseEmbedding
from talweg.optimizers import (
    SGD,
    SWA,
    LazyAdam,
    Lookahead,
    LossScaleOptimizer,
    MovingAverage,
    SkipNonFinite,
    Transformed,
)
from talweg.transforms import AdaptiveGradientClipping, GradientCentralization

each_wrapper = pytest.mark.parametrize("names", [*WRAPPER_NAMES, NESTED])


@each_wrapper
def test_rate_clock_and_state_are_forwarded(names):
    inner = keras.optimizers.Adam(0.5)
    wrapper = wrap(names, inner)
    run(wrapper, steps=2)
    assert_identical([wrapper.learning_rate, wrapper.lr, wrapper.iterations], [0.5, 0.5, 2])
    wrapper.learning_rate = 0.25
    assert_identical([inner.learning_rate], [0.25])
    wrapper.lr = 0.125
    assert_identical([inner.learning_rate], [0.125])
    wrapper.loss_scale_factor = 8
    assert inner.loss_scale_factor == wrapper.loss_scale_factor == 8
    identities = [id(v) for v in wrapper.variables]
    assert identities == [id(v) for v in wrapper.weights]
    assert len(set(identities)) == len(identities)
    assert set(identities) >= {id(v) for v in inner.variables}
    wrapper.set_weights([np.ones(v.shape) for v in wrapper.variables])
    assert_identical([inner.iterations], [1])
    with pytest.raises(ValueError, match="shapes"):
        wrapper.set_weights([])


@pytest.mark.parametrize("name", [n for n in WRAPPER_NAMES if "-" not in n])
def test_what_can_be_wrapped(name):
    assert isinstance(wrap(name, "adam").inner_optimizer, keras.optimizers.Adam)
    for other in (None, 0.1, keras.optimizers.Adam, keras.losses.Huber()):
        with pytest.raises(TypeError, match="an instance or a name"):
            wrap(name, other)
    for scaler in (keras.optimizers.LossScaleOptimizer, LossScaleOptimizer):
        with pytest.raises(ValueError, match="Loss scaling goes outermost"):
            wrap(name, scaler(SGD()))


@pytest.mark.parametrize("inner", [keras.optimizers.AdamW, in_full(talweg.optimizers.AdamW)])
def test_the_live_weights_are_those_of_the_inner_optimizer_alone(inner):
    def train(names):
        optimizer = inner(0.1, 0.5, clipnorm=0.1, loss_scale_factor=16)
        optimizer = wrap(names, optimizer) if names else optimizer
        optimizer.exclude_from_weight_decay(var_names=["kernel"])
        # Regularized, for a dense gradient: Keras cannot unscale `tf.IndexedSlices`.
        return fit(small_model(optimizer, partial(SparseEmbedding, embeddings_regularizer="l2")))

    assert_close(train("SWA-SkipNonFinite-MovingAverage"), train(""))


@pytest.mark.parametrize("inner", [in_full(keras.optimizers.SGD), SGD])
def test_accumulation_moves_averages_and_syncs_by_real_updates(inner):
    def train(batch_size, **options):
        optimizer = wrap("SWA-Lookahead", inner(0.1, **options))
        return fit(small_model(optimizer), 48, batch_size=batch_size) + optimizer.averages()

    assert_close(train(4, gradient_accumulation_steps=3), train(12))


def test_each_slot_is_stored_once(tmp_path):
    model = small_model(wrap(NESTED, LazyAdam()))
    fit(model)
    model.save_weights(tmp_path / "model.weights.h5")
    shapes = []
    with h5py.File(tmp_path / "model.weights.h5") as file:
        file.visititems(lambda _, item: shapes.append(getattr(item, "shape", None)))
    assert shapes.count((40, 4)) == 5  # weight, two moments, average, slow weight


@pytest.mark.usefixtures("mixed_float16")
@pytest.mark.full
def test_mixed_float16_trains_saves_and_resumes_in_a_new_process(tmp_path):
    def train(model):
        fit(model, size=16, callbacks=[talweg.callbacks.UseAverages()])  # ends between two syncs

    model = small_model(wrap("MovingAverage-Lookahead", LazyAdam(0.05)))
    assert type(model.optimizer) is keras.optimizers.LossScaleOptimizer
    loss = model.evaluate(*data(16), verbose=0)
    train(model)
    train(model)
    assert model.evaluate(*data(16), verbose=0) < loss
    model.save(tmp_path / "model.keras")
    run_python(
        """
        import talweg, keras, numpy as np
        from support.models import fit
        keras.mixed_precision.set_global_policy("mixed_float16")
        model = keras.saving.load_model("model.keras")
        np.savez("after", *fit(model, size=16, callbacks=[talweg.callbacks.UseAverages()]))
        """,
        tmp_path,
    )
    keras.mixed_precision.set_global_policy("float32")
    with pytest.warns(talweg.TalwegWarning, match="that scaler is gone"):
        unscaled = keras.saving.load_model(tmp_path / "model.keras").optimizer
    assert_identical(unscaled.variables, model.optimizer.inner_optimizer.variables)
    train(model)
    assert_identical(np.load(tmp_path / "after.npz").values(), model.weights)


def test_our_loss_scaler_follows_that_of_keras():
    def trajectory(cls):
        optimizer, variables = cls(SGD(0.5), 8.0, 2), initial_variables()
        apply, scales = compiled_apply(optimizer, variables, xla=False), []
        for number, (table, bias) in enumerate(gradients("dense", steps=7)):
            apply([table, bias * (np.inf if number in (1, 4) else 1)])
            scales.append(float(optimizer.dynamic_scale))
        return [*variables, scales, optimizer.iterations]

    assert issubclass(LossScaleOptimizer, keras.optimizers.LossScaleOptimizer)
    assert_close(trajectory(LossScaleOptimizer), trajectory(keras.optimizers.LossScaleOptimizer))


@pytest.mark.parametrize("bad", [np.nan, in_full(np.inf)])
@pytest.mark.parametrize("inner", [LazyAdam, keras.optimizers.Adam])
def test_a_non_finite_step_changes_nothing(inner, bad):
    optimizer = SkipNonFinite(wrap("MovingAverage", inner(gradient_accumulation_steps=2)))
    variables = initial_variables()
    apply = compiled_apply(optimizer, variables)
    for value, skipped in [(1, 0), (bad, 1), (1, 1), (bad, 2)]:
        before = snapshot(variables + optimizer.inner_optimizer.variables)
        apply([Rows(tensor([2], "int32"), tensor([[1, value, 1]])), tensor([1, 1, 1])])
        assert int(optimizer.skipped) == skipped
        if value != 1:
            assert_identical(variables + optimizer.inner_optimizer.variables, before)
    assert_identical([optimizer.iterations], [1])


@pytest.mark.full("tensorflow")
@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", [False, in_full(True, on=["torch"])])
def test_too_many_skips_stop_training_and_lose_nothing(jit_compile):
    def train(bad_batches, **arguments):
        x, y = data()
        y[np.isin(np.arange(24) // 4, bad_batches)] = np.nan
        model.fit(x, y, 4, shuffle=False, verbose=0, **arguments)

    model = small_model(SkipNonFinite(SGD(0.1), max_consecutive=2), jit_compile=jit_compile)
    with pytest.raises(Exception, match="max_consecutive=2 steps in a row"):
        train([1, 2, 3], epochs=20)
    assert_close(model.weights, fit(small_model(SGD(0.1)), size=24, steps_per_epoch=1))
    if not (jit_compile and BACKEND == "tensorflow"):
        assert int(model.optimizer.skipped) <= 12
    train([1, 2, 4])
    assert_identical([model.optimizer.iterations], [4])


def test_transformers_run_in_order_on_dense_unscaled_gradients():
    def add_one(pairs):
        return [(g + 1, v) for g, v in pairs]

    def double(pairs):
        return ((g * 2, v) for g, v in pairs)

    table = variable([[0.0], [0.0]])
    inner = MovingAverage(
        Transformed(SGD(1, lazy=True, loss_scale_factor=4), [add_one, double]), 0.5
    )
    inner.apply([Rows([0], [[12.0]])], [table])
    assert_identical([table, *inner.averages()], [[[-8], [-2]], [[-4], [-1]]])
    with pytest.raises(TypeError, match=r"must return .*pairs. Received: None"):
        Transformed("sgd", [lambda pairs: None]).apply([tensor([[1], [1]])], [table])


@pytest.mark.parametrize(
    ("name", "shape", "axes"),
    [("kernel", (4, 3), 0), ("kernel", (2, 2, 3, 4), (0, 1, 2)), ("embeddings", (4, 3), 1)],
)
def test_shipped_transformers(name, shape, axes):
    weight, gradient = np.random.default_rng(0).normal(size=(2, *shape))

    def step(transformer):
        target = variable(weight, name)
        Transformed(SGD(1), [transformer]).apply([tensor(gradient)], [target])
        return weight - target.numpy()

    def norm(x):
        return np.sqrt((x**2).sum(axes, keepdims=True))

    clipped = gradient * np.minimum(1, 0.9 * norm(weight) / norm(gradient))
    assert not np.allclose(clipped, gradient)
    assert_close([step(AdaptiveGradientClipping(0.9))], [clipped])
    assert_close([step(GradientCentralization())], [gradient - gradient.mean(axes, keepdims=True)])


def test_shipped_transformers_on_vectors_and_scalars():
    variables = [variable([0.0, 0.0], "bias"), variable(2.0, "scale"), variable([[2.0]], "kernel")]
    transformers = [GradientCentralization(), AdaptiveGradientClipping(0.5, epsilon=1.0)]
    Transformed(SGD(1), transformers).apply([tensor([3, 4]), tensor(5), tensor([[5]])], variables)
    assert_close(variables, [[-0.3, -0.4], 1, [[1]]])


@pytest.mark.parametrize(
    ("cls", "name", "value"),
    [
        (MovingAverage, "average_decay", 1.5),
        (MovingAverage, "num_updates", -1),
        (MovingAverage, "start_step", 0.5),
        (SWA, "average_period", 0),
        (SWA, "start_averaging", -1),
        (Lookahead, "sync_period", 0),
        (Lookahead, "slow_step_size", 2),
        (SkipNonFinite, "max_consecutive", -1),
        (LossScaleOptimizer, "initial_scale", 0),
        (Transformed, "gradient_transformers", 3),
    ],
)
def test_a_bad_argument_is_named_and_quoted(cls, name, value):
    with pytest.raises(ValueError, match=f"{name}={value}"):
        cls("sgd", **{name: value})


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_a_model_that_is_built_by_its_first_step(steps_per_execution):
    def train(*first_layers):
        dense = keras.layers.Dense(1, kernel_initializer="ones")
        model = keras.Sequential([*first_layers, dense])
        optimizer = wrap("MovingAverage-Lookahead", SGD(1e-4))
        model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
        return fit(model) + optimizer.averages()

    assert_close(train(), train(keras.Input((3,))))
