"""A freed row passes nothing on, whatever the optimizer."""

from functools import partial

import keras
import numpy as np
import pytest

import talweg
from support import catalogue
from support.arrays import BACKEND, tensor, to_numpy
from support.keyed import drifting, keyed_model, rows_of, seeded_layer
from talweg._core import memory
from talweg.keyed import blanks
from talweg.optimizers import SOAP, AdamW, MovingAverage

pytestmark = pytest.mark.filterwarnings("ignore::talweg.SlowPathWarning")

OF_KERAS = ("Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "Ftrl", "Lion", "Nadam", "RMSprop")


class StatelessScaler(keras.optimizers.LossScaleOptimizer):
    """On JAX, Keras's scaler works only as `fit` calls it."""

    def apply(self, gradients, weights):
        if BACKEND != "jax":
            return super().apply(gradients, weights)
        state, values = ([each.value for each in group] for group in (self.variables, weights))
        new_weights, new_state = self.stateless_apply(state, gradients, values)
        for variable, value in zip(weights + self.variables, new_weights + new_state, strict=True):
            variable.assign(value)
        return None


def everything(**options):
    options |= {"catch_up": True, "gradient_accumulation_steps": 3}
    return catalogue.wrap("SkipNonFinite-MovingAverage", AdamW(0.06, weight_decay=0.5, **options))


MAKERS = {name: partial(make, lazy=True) for name, make in catalogue.ELEMENT_WISE.items()}
MAKERS |= {name: partial(make, lazy=True) for name, make in catalogue.WRAPPERS.items()}
MAKERS |= {f"keras.{name}": partial(getattr(keras.optimizers, name), 0.06) for name in OF_KERAS}
MAKERS |= {
    "everything": partial(everything, lazy=True),
    "dense Adam": talweg.optimizers.Adam,
    "half-size state": partial(talweg.optimizers.LazyAdam, 0.06, state_dtype="bfloat16"),
    "Partition": partial(
        catalogue.ALL_UNDER_FIT["Partition"], lazy=True, gradient_accumulation_steps=3
    ),
    "around Keras's": catalogue.ALL_UNDER_FIT["MovingAverage-Lookahead-KerasSGD"],
    "Keras's, with all options": lambda: StatelessScaler(
        keras.optimizers.SGD(0.06, 0.9, use_ema=True, gradient_accumulation_steps=3), 1.0
    ),
}


def next_tenant(make, history):
    """What becomes of a new key in the row of one that had these gradients, and all its state."""
    layer, optimizer, other = seeded_layer(2), make(), keras.Variable([1.0], name="bias")
    table = layer.embeddings
    optimizer.build([table, other])

    def train(gradients):
        layer(talweg.keys(list(gradients)), training=True)
        dense = np.zeros(table.shape, "float32")
        dense[rows_of(layer, list(gradients))] = np.outer(list(gradients.values()), [1, -2, 3])
        optimizer.apply([tensor(dense), tensor([1.0])], [table, other])

    for gradient in history:
        train({"stays": 1.0, "goes": gradient})
    train({"stays": 1.0})
    (row,) = rows_of(layer, ["goes"])
    assert layer.evict(optimizer, idle_steps=1) == 1
    for gradient in (0.5, -0.25, 1.0, 0.5):
        train({"comes": gradient, "stays": 1.0})
    assert rows_of(layer, ["comes"]) == row
    state = [v for v in optimizer.variables if v.shape[:1] == table.shape[:1]]
    return [to_numpy(v)[row] for v in (table, *state) if not v.name.endswith("_touched")]


@pytest.mark.in_turn
@catalogue.each_in_full(MAKERS, quick={"everything", "keras.Adagrad"})
def test_a_new_key_fares_as_in_a_row_that_never_had_a_gradient(make):
    used, unused = next_tenant(make, [3.0, -1.0, 0.0, 2.0]), next_tenant(make, [0.0] * 4)
    for ours, expected in zip(used, unused, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_large_variables_are_reset_in_place_too(monkeypatch):
    expected = next_tenant(MAKERS["everything"], [0.0] * 4)
    monkeypatch.setattr(memory, "FEWEST_ENTRIES", 1)
    for is_on_host in (True, False):
        if not is_on_host:
            monkeypatch.setattr(memory, "memory_of", lambda variable: None)
        for ours, theirs in zip(
            next_tenant(MAKERS["everything"], [3.0] * 4), expected, strict=True
        ):
            np.testing.assert_array_equal(ours, theirs)


WHOLE = {name: make for name, make in catalogue.RULES.items() if make.func.whole_tensor_need}
WHOLE["Adafactor"] = keras.optimizers.Adafactor


@pytest.mark.in_turn
@catalogue.each_in_full(WHOLE, quick={"Adafactor"})
def test_under_rules_that_see_whole_tensors_a_freed_row_has_an_unused_rows_state(make):
    layers, optimizer = [seeded_layer(2, name=name) for name in "ab"], make()
    tables = [layer.embeddings for layer in layers]
    for layer in layers:
        layer(talweg.keys([7]), training=True)
        layer.embeddings.assign(np.full(layer.embeddings.shape, 0.5))
    gradient = np.zeros(tables[0].shape, "float32")
    gradient[0] = 1, -2, 3
    for _ in range(3):
        optimizer.apply([tensor(gradient)] * 2, tables)
    state = [*tables, *(v for v in optimizer.variables if v.shape[:1] == tables[0].shape[:1])]
    # An SVD of three columns leaves rounding errors in the first three rows.
    differing = lambda: sum(np.any(to_numpy(v)[0] != to_numpy(v)[3]) for v in state)  # noqa: E731
    before = differing()
    layers[1].evict(optimizer, idle_steps=0)
    assert differing() == before / 2 > 0
    layers[0].evict(optimizer, idle_steps=0)
    assert differing() == 0


@pytest.mark.once
def test_state_that_is_not_by_rows_or_not_clearly_the_tables_is_refused():
    layer, twin, soap, adam = seeded_layer(2), seeded_layer(2), SOAP(), keras.optimizers.Adam()
    twin.embeddings._path = layer.embeddings.path
    soap.build([layer.embeddings])
    adam.build([layer.embeddings, twin.embeddings])
    before = layer.get_weights()
    layer(talweg.keys([7]), training=True)
    for optimizer, message in ((soap, "mixes the rows"), (adam, "Two weights have the path")):
        with pytest.raises(ValueError, match=message):
            layer.evict(optimizer, idle_steps=0)
    assert layer.usage().size == 1
    blanks.keep_state_true(soap, layer.embeddings, layer._directory)
    with pytest.warns(talweg.TalwegWarning, match="1 rows keep the state of earlier keys"):
        layer.set_weights(before)


def test_freed_rows_get_new_values_like_the_initializers():
    layer = seeded_layer(400, 16)
    layer(talweg.keys(range(300)), training=True)
    rows = rows_of(layer, range(300))
    layer.embeddings.assign(np.where(np.arange(418)[:, None] < 400, 9.0, layer.embeddings.numpy()))
    layer.evict(None, idle_steps=0)
    fresh = layer.embeddings.numpy()[rows]
    assert len(np.unique(fresh, axis=0)) == 300
    assert (fresh.mean(), fresh.std()) == pytest.approx((0, 0.1), abs=0.02)


@pytest.mark.parametrize("fewest", [1, 2**21], ids=["in place", "assigned"])
@pytest.mark.parametrize("make", [keras.optimizers.Adam, lambda: MovingAverage(AdamW(lazy=True))])
@pytest.mark.full("jax", "tensorflow")
def test_earlier_weights_do_not_get_the_state_of_later_keys(make, fewest, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "FEWEST_ENTRIES", fewest)
    model, saver = keyed_model(make(), 48), talweg.checkpoints.ModelSaver(tmp_path)
    layer = model.get_layer("items")
    model.fit(*drifting(32), batch_size=8, verbose=0)
    earlier = saver.save_latest(model, 1)
    layer.evict(model.optimizer, idle_steps=1)
    stayers = layer.keys_and_vectors()[0]
    model.fit(*drifting(32, first=100), batch_size=8, verbose=0)
    later = rows_of(layer, np.setdiff1d(layer.keys_and_vectors()[0], stayers))
    saver.restore(model, earlier, with_optimizer=False)
    momentum = next(v for v in model.optimizer.variables if v.shape == layer.embeddings.shape)
    assert momentum.numpy()[rows_of(layer, stayers)].all()
    assert not momentum.numpy()[later].any()
    if isinstance(model.optimizer, MovingAverage):
        average = to_numpy(model.optimizer.averages()[0])
        np.testing.assert_array_equal(average[later], layer.embeddings.numpy()[later])
