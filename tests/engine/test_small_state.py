"""`state_dtype`, `rowwise`, and the edges of `cautious`."""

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
from support.catalogue import ELEMENT_WISE, each_in_full
from support.models import fit, small_model
from support.streams import initial_variables, run
from talweg.backend import native
from talweg.optimizers import LAMB, SGD, Adagrad, Adam, RMSprop


def state_bytes(optimizer):
    return sum(v.numpy().nbytes for v in optimizer.variables if len(v.shape))


@each_in_full(
    {name: ELEMENT_WISE[name] for name in ELEMENT_WISE if "cautious" not in name},
    ["Adam", "Adan", "COCOB"],
)
@pytest.mark.full("jax")
@pytest.mark.in_turn
def test_narrow_state_follows_the_wide_on_every_path(make):
    start, wide = snapshot(initial_variables()), run(make(lazy=True), steps=4)
    narrow = run(make(lazy=True, state_dtype="bfloat16"), steps=4)
    assert_close(run(make(lazy=True, state_dtype="bfloat16"), form="dense", steps=4), narrow)
    for ours, exact, first in zip(narrow, wide, start, strict=True):
        assert np.abs(ours - exact).max() <= 0.02 * np.abs(exact - first).max()


@pytest.mark.full("tensorflow")
def test_narrow_state_is_half_the_memory_and_resumes_exactly(tmp_path):
    model = small_model(Adam(0.05, lazy=True, state_dtype="bfloat16"))
    fit(model)
    wide = Adam()
    wide.build(model.trainable_variables)
    assert 2 * state_bytes(model.optimizer) == state_bytes(wide)
    model.save(tmp_path / "model.keras")
    saver = talweg.checkpoints.ModelSaver(tmp_path / "store")
    saver.save_latest(model, 1)
    resumed = small_model(Adam(0.05, lazy=True, state_dtype="bfloat16"))
    saver.resume(resumed)
    expected = fit(model, seed=2)
    assert_identical(fit(keras.saving.load_model(tmp_path / "model.keras"), seed=2), expected)
    assert_identical(fit(resumed, seed=2), expected)


def test_narrow_state_of_a_scalar_can_be_fingerprinted():
    optimizer = Adam(state_dtype="bfloat16")
    optimizer.build([variable(1.0, "temperature")])
    assert bytes(native.host_bytes(native.read(optimizer.variables[-1]))) == bytes(2)


@pytest.mark.parametrize("order", [1, -1])
def test_set_weights_converts_a_table_s_narrow_state(order):
    source, target = [SGD(1, 0.5, lazy=True, state_dtype=d) for d in ("bfloat16", None)][::order]
    tables = [variable([[0.0]]), variable([[0.0]])]
    source.apply([tensor([[1.5]])], tables[:1])
    target.build(tables[1:])
    target.set_weights([v.numpy() for v in source.variables])
    target.apply([tensor([[1]])], tables[1:])
    assert_identical(tables[1:], [[[-1.75]]])


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("other", [{"lazy": True}, {"state_dtype": "bfloat16"}], ids="".join)
@pytest.mark.full("jax")
def test_a_table_s_narrow_state_loads_as_numbers_elsewhere(other, order, tmp_path):
    def accumulator(model):
        held = model.optimizer.variables[2].numpy()
        return held.view("bfloat16") if held.dtype == "int16" else held

    options = [{"lazy": True, "state_dtype": "bfloat16"}, other][::order]
    source, target = (small_model(Adagrad(**each), run_eagerly=True) for each in options)
    fit(source, size=8)
    source.save_weights(tmp_path / "model.weights.h5")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "model.weights.h5")
    saved, loaded = (accumulator(model).astype("float32") for model in (source, target))
    np.testing.assert_allclose(loaded, saved, rtol=2**-8)
    np.testing.assert_allclose(loaded[-1], 0.1, rtol=2**-8)  # no batch has this row


def test_rounding_is_unbiased_where_rounding_to_nearest_would_stall():
    weights, optimizer = (
        [variable(np.zeros((50, 40)), "kernel")],
        RMSprop(rho=0.999, state_dtype="bfloat16"),
    )
    apply = compiled_apply(optimizer, weights)
    optimizer.variables[-1].assign(np.ones((50, 40)))
    for _ in range(300):
        apply([tensor(np.zeros((50, 40)))])
    (velocity,) = snapshot(optimizer.variables[-1:])
    assert velocity.mean() == pytest.approx(0.999**300, abs=0.003)
    assert 0.01 < velocity.std() < 0.05  # as for independent draws
    assert max(velocity.mean(axis).std() for axis in (0, 1)) < 0.01


@pytest.mark.parametrize("option", [{"state_dtype": "bfloat16"}, {"cautious": True}])
def test_a_nan_gradient_stays_visible_and_any_rank_works(option):
    weights = [variable(np.ones(shape), f"w{len(shape)}") for shape in [(), (2,), (2, 1, 3)]]
    optimizer = SGD(0.5, 0.5, **option)
    optimizer.apply([tensor(np.full(w.shape, np.nan)) for w in weights], weights)
    assert all(np.isnan(x).all() for x in snapshot(weights + optimizer.variables[2:]))
    with pytest.raises(ValueError, match=r"LAMB needs the norm"):
        LAMB(**option)


@pytest.mark.parametrize("lazy", [True, False])
def test_rowwise_keeps_one_number_a_row(lazy):
    for cls, shapes in [(Adagrad, [(6, 1), (3,)]), (Adam, [(6, 3), (6, 1), (3,), (3,)])]:
        optimizer = cls(rowwise=True, lazy=lazy)
        run(optimizer, steps=1)
        assert [tuple(v.shape) for v in optimizer.variables[2:]] == shapes
    with pytest.warns(talweg.TalwegWarning, match="rowwise=True found no"):
        Adam(rowwise=True).build([variable([[1.0]], "kernel")])


@pytest.mark.parametrize(
    "option", [{"state_dtype": "float16"}, {"cautious": 1}, {"rowwise": "yes"}]
)
def test_bad_values(option):
    ((name, value),) = option.items()
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        Adam(**option)
