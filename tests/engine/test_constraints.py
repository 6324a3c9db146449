"""A constraint that acts row by row runs on touched rows, with the numbers of a whole pass."""

import keras
import numpy as np
import pytest
from keras import constraints

import talweg
from support.arrays import ON_CPU, assert_close, assert_identical
from support.catalogue import cases, wrap
from support.models import fit, small_model
from talweg.optimizers import SGD, LazyAdam

BY_ROWS = {
    "MaxNorm": constraints.MaxNorm(0.4, axis=1),
    "UnitNorm": constraints.UnitNorm(axis=-1),
    "MinMaxNorm": constraints.MinMaxNorm(0.5, 0.6, axis=[1]),
    "NonNeg": constraints.NonNeg(),
}
WHOLE = {
    "columns": constraints.MaxNorm(0.4),
    "gradual": constraints.MinMaxNorm(0.5, 0.6, rate=0.5, axis=1),
    "subclass": type("Mine", (constraints.NonNeg,), {"__call__": lambda self, w: w * 0.875})(),
}


def constrained_model(optimizer, constraint, rows=40):
    def layer(*arguments, **keywords):
        return keras.layers.Embedding(*arguments, **keywords, embeddings_constraint=constraint)

    return small_model(optimizer, layer, rows)


def pair(constraint, names="EpochClock", **options):
    """Plain SGD does nothing to an untouched row, so Keras's is the reference."""
    ours, theirs = SGD(0.125, lazy=True, **options), keras.optimizers.SGD(0.125)
    return [constrained_model(wrap(names, each), constraint) for each in (ours, theirs)]


def path_of(model):
    return model.optimizer.table_paths()[0].path


@pytest.mark.parametrize("jit_compile", ["auto", pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("constraint", cases(BY_ROWS, quick=["MaxNorm"]))
@pytest.mark.full("jax")
@pytest.mark.in_turn
def test_also_after_new_weights_are_set(constraint, jit_compile):
    ours, theirs = pair(constraint, jit_compile=jit_compile)
    initial = ours.get_weights()
    for _ in range(3):
        assert_close(fit(ours), fit(theirs), atol=1e-5)
        for model in (ours, theirs):
            model.set_weights(initial)
    assert path_of(ours) == ("kernel" if jit_compile and ON_CPU else "rows")


@pytest.mark.in_turn
@pytest.mark.full
@pytest.mark.parametrize("constraint", WHOLE.values(), ids=WHOLE)
def test_any_other_constraint_sees_every_row_and_warns(constraint):
    ours, theirs = pair(constraint)
    assert_close(fit(ours), fit(theirs), atol=1e-5)
    assert path_of(ours) == "whole"
    with pytest.warns(talweg.SlowPathWarning, match="constraint runs over every row"):
        fit(constrained_model(LazyAdam(), constraint, rows=125_000), size=4)


@pytest.mark.full
def test_rows_that_lookahead_moves_are_constrained_again():
    ours, theirs = pair(BY_ROWS["MaxNorm"], "Lookahead")
    assert_close(fit(ours, size=20), fit(theirs, size=20), atol=1e-5)


@pytest.mark.full
@pytest.mark.parametrize("is_built", [True, False])
def test_a_resumed_run_makes_no_second_pass(is_built, tmp_path):
    unbroken, resumed = (constrained_model(LazyAdam(0.1), BY_ROWS["UnitNorm"]) for _ in range(2))
    after_one = fit(unbroken)
    unbroken.save_weights(tmp_path / "model.weights.h5")
    if is_built:
        fit(resumed, size=8)
    resumed.load_weights(tmp_path / "model.weights.h5")
    expected = fit(unbroken)
    assert_identical(fit(resumed), expected)
    assert np.array_equal(expected[0][30:], after_one[0][30:])
