"""Loading what fits into a model that has changed."""

import keras
import numpy as np
import pytest

from support.arrays import assert_close, assert_identical, snapshot
from support.catalogue import in_full, wrap
from support.models import fit, small_model
from talweg.checkpoints import ModelSaver
from talweg.optimizers import Adagrad, Adam, LazyAdam, Partition

OPTIMIZERS = {
    "averaged": lambda: wrap("MovingAverage", LazyAdam(0.1)),
    "Lookahead": lambda: wrap("SWA", wrap("Lookahead", LazyAdam(0.1, state_dtype="bfloat16"))),
    "Partition": lambda: Partition({"table": Adagrad(0.1, lazy=True, rowwise=True)}, Adam(0.1)),
    "Keras's": lambda: keras.optimizers.Adam(0.1),
}


def saved(model, folder):
    saver = ModelSaver(folder)
    return saver, saver.save_latest(model, 1)


@pytest.mark.in_turn
@pytest.mark.stack
@pytest.mark.parametrize("kind", ["averaged", *map(in_full, list(OPTIMIZERS)[1:])])
def test_a_table_that_grew_trains_on_as_the_old_one_would(kind, tmp_path):
    old, new = small_model(OPTIMIZERS[kind]()), small_model(OPTIMIZERS[kind](), rows=48)
    fit(old)
    initial = new.get_weights()[0][40:]
    saver, candidate = saved(old, tmp_path)
    report = saver.warm_start(new, candidate)
    assert (report.moved, report.loaded) == ({"table/embeddings": 40}, ["head/kernel", "head/bias"])
    assert "moved   table/embeddings: 40 rows" in str(report)
    for model in (old, new):
        fit(model, seed=2)
        if hasattr(model.optimizer, "swap_weights"):
            model.optimizer.swap_weights()
    table, *rest = new.get_weights()
    assert_close([table[:40], *rest, table[40:]], [*old.get_weights(), initial])


def language_model(tokens, extra_layer=False):
    layers = [keras.Input((), dtype="int32"), keras.layers.Embedding(len(tokens), 4, name="words")]
    layers += [keras.layers.Dense(4), *[keras.layers.LayerNormalization()] * extra_layer]
    model = keras.Sequential([*layers, keras.layers.Dense(len(tokens), name="logits")])
    model.compile(Adam(0.5 if extra_layer else 0.1), "mse")
    return model


def momentum_of(weight, model):
    name = f"{weight.path.replace('/', '_')}_momentum"
    return next(slot for slot in model.optimizer.variables if slot.name == name)


def test_rows_and_their_slots_follow_their_tokens(tmp_path):
    old, new = language_model("abc"), language_model("cxa", extra_layer=True)
    old.optimizer.apply([keras.ops.cos(w) for w in old.weights], old.weights)
    saver, candidate = saved(old, tmp_path)
    before, pair = snapshot(new.weights), (list("abc"), np.array(list("cxa")))
    report = saver.warm_start(new, candidate, {"words": pair, "logits": pair})
    for name, axis in (("words", 0), ("logits", 1)):
        weights = [model.get_layer(name).weights[0] for model in (old, new)]
        slots = [momentum_of(weight, m) for m, weight in zip((old, new), weights, strict=True)]
        for theirs, ours in (snapshot(weights), snapshot(slots)):
            assert_identical([ours.take([0, 2], axis)], [theirs.take([2, 0], axis)])
        assert not slots[1].numpy().take(1, axis).any()
    assert_identical([new.get_weights()[0][1]], [before[0][1]])
    assert_identical(new.layers[1].weights, old.layers[1].weights)  # whatever number its name has
    assert [path.split("/")[-1] for path in report.left] == ["gamma", "beta"]
    assert_identical([new.optimizer.iterations, new.optimizer.learning_rate], [1, 0.5])


@pytest.mark.once
@pytest.mark.parametrize(
    ("vocabularies", "message"),
    [
        ({"word": (["a"], ["b"])}, "names 'word', which is not among .*'words'"),
        ({"words": (list("abc"), list("abc"))}, "new vocabulary of 'words' has 3 tokens"),
        ({"words": (list("ab"), list("abcde"))}, "old vocabulary of 'words' has 2 tokens"),
        ({"words": (list("aab"), list("abcde"))}, "the token 'a' twice"),
        ({"words": list("ab")}, "a pair"),
    ],
)
def test_a_vocabulary_that_does_not_fit_loads_nothing(vocabularies, message, tmp_path):
    (saver, candidate), model = saved(language_model("abc"), tmp_path), language_model("abcde")
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=message):
        saver.warm_start(model, candidate, vocabularies)
    assert_identical(model.weights, before)


@pytest.mark.once
def test_what_does_not_fit_is_reported_and_nothing_at_all_is_an_error(tmp_path):
    saver, candidate = saved(small_model("adam"), tmp_path)
    report = saver.warm_start(small_model("sgd", rows=30), candidate)
    assert "the checkpoint has shape (40, 4)" in report.left["table/embeddings"]
    assert (report.unused, report.optimizers["optimizer"][:4]) == (["table"], "left")
    with pytest.raises(ValueError, match=r"(?s)Nothing in .* fits.*words/embeddings"):
        saver.warm_start(language_model("abc"), candidate)


def towers(names):
    inputs = keras.Input((2,))
    built = [keras.Sequential([keras.layers.Dense(2) for _ in "ab"], name=name) for name in names]
    return keras.Model(inputs, [tower(inputs) for tower in built])


@pytest.mark.once
def test_layers_go_with_the_named_blocks_that_hold_them(tmp_path):
    old, new = towers(["users", "items"]), towers(["context", "items", "users"])
    before, (saver, candidate) = snapshot(new.layers[1].weights), saved(old, tmp_path)
    assert len(saver.warm_start(new, candidate).left) == 4
    assert_identical(new.get_layer("context").weights, before)
    for name in ("users", "items"):
        assert_identical(new.get_layer(name).weights, old.get_layer(name).weights)
