"""The warning about an initial accumulator that swamps a table's gradients."""

import keras
import numpy as np
import pytest

from support.arrays import tensor, variable
from support.catalogue import in_full, wrap
from talweg import Rows, TalwegWarning, groups
from talweg.optimizers import Adagrad, Ftrl, Partition, ProximalAdagrad


def train(optimizer, gradient):
    table = variable(np.zeros((5, 2)))
    for _ in range(3):
        optimizer.apply([Rows([1], tensor([[gradient] * 2]))], [table])
    optimizer.finalize_variable_values([table])
    return table.numpy()[1, 0]


@pytest.mark.parametrize("cls", [Adagrad, Ftrl, ProximalAdagrad])
@pytest.mark.parametrize("options", [{}, in_full({"state_dtype": "bfloat16"})])
def test_tiny_gradients_are_pointed_out_and_the_cure_works(cls, options):
    with pytest.warns(TalwegWarning, match=r"value=0.1 swamps the gradients of 'embeddings'"):
        swamped = train(cls(0.1, lazy=True, **options), 1e-5)
    assert train(cls(0.1, initial_accumulator_value=0, lazy=True, **options), 1e-5) < 50 * swamped


def test_it_is_silent_for_gradients_that_will_add_up_and_for_a_held_table():
    assert train(Adagrad(0.1, lazy=True), 0.01) < 0
    assert train(Adagrad(0.1, lazy=True, groups=[groups.Group("embeddings", 0.0)]), 1e-5) == 0


@pytest.mark.full("tensorflow")
def test_fit_gives_it_through_a_wrapper_and_a_partition():
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(1000, 4, name="items")(ids))
    parts = {"items": Adagrad(0.1, lazy=True, rowwise=True)}
    model.compile(wrap("SkipNonFinite", Partition(parts, "sgd")), "mse")
    with pytest.warns(TalwegWarning, match="swamps the gradients of 'items/embeddings'"):
        model.fit(np.arange(1000), np.zeros((1000, 4)), batch_size=500, verbose=0)
