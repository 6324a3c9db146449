"""A run says what it does, and what the script has changed since the last start counts."""

import re

import keras
import numpy as np
import pytest
from keras import callbacks
from keras.optimizers.schedules import CosineDecay

from support.arrays import assert_close, assert_identical, snapshot
from support.models import batch_norm_model, data, small_model
from support.runs import Stop, interrupted, run_in_pieces
from talweg import TalwegWarning
from talweg.callbacks import KeepCheckpoints
from talweg.groups import Group
from talweg.optimizers import SGD, Adagrad, Adam, AdamW, MovingAverage, Partition
from talweg.resuming.script import Script

X, Y = data(16)


def train(model, folder, epochs, y=Y, monitor="loss", **arguments):
    arguments = {"batch_size": 4, "verbose": 0, "shuffle": False} | arguments
    return KeepCheckpoints(folder, monitor).fit(model, X, y, epochs=epochs, **arguments)


def naming(*edits):
    text = "; ".join(f"`{name}` was {old!r} and is now {new!r}" for name, old, new in edits)
    return pytest.warns(TalwegWarning, match=re.escape(f": {text}."))


def set_scale(optimizer, value):
    optimizer.groups[0].rate_scale = value


EDITS = {
    "Keras's rate": (keras.optimizers.Adam, "learning_rate", None),
    "rate": (Adam, "learning_rate", None),
    "groups": (lambda x: Adam(0.1, groups=[Group("head", x)]), "groups[0].rate_scale", set_scale),
    "part": (
        lambda rate: MovingAverage(Partition({"head": SGD(rate)}, SGD(0.1))),
        "parts[0].learning_rate",
        lambda optimizer, rate: setattr(optimizer.optimizer.parts[0], "learning_rate", rate),
    ),
    "decay that rows owe": (
        lambda decay: AdamW(0.1, decay, lazy=True, catch_up=True),
        "weight_decay",
        lambda optimizer, decay: setattr(optimizer, "weight_decay", decay),
    ),
}


@pytest.mark.full("jax", "tensorflow")
@pytest.mark.in_turn
@pytest.mark.parametrize("case", EDITS)
def test_an_edit_counts_as_an_assignment_at_that_point_would(case, tmp_path):
    make, name, assign = EDITS[case]
    train(small_model(make(0.1)), tmp_path, epochs=1)
    with naming((f"optimizer.{name}", 0.1, 0.001)):
        train(small_model(make(0.001)), tmp_path, epochs=2)
    train(model := small_model(make(0.001)), tmp_path, epochs=3)  # which is no edit any more

    expected, arguments = small_model(make(0.1)), {"batch_size": 4, "shuffle": False, "verbose": 0}
    expected.fit(X, Y, **arguments)
    (assign or (lambda each, x: setattr(each, name, x)))(expected.optimizer, 0.001)
    expected.fit(X, Y, epochs=2, **arguments)
    assert_close(model.weights, expected.weights)


class Annealing(callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        optimizer = self.model.optimizer
        optimizer.learning_rate = float(optimizer.learning_rate) / 2
        optimizer.weight_decay /= 2
        optimizer.groups[0].rate_scale /= 2


@pytest.mark.full("jax", "tensorflow")
def test_what_callbacks_made_of_a_setting_is_kept_and_is_no_edit(tmp_path):
    def new_model(rate=0.125):
        return small_model(AdamW(rate, 0.5, groups=[Group("head", 2)]))

    def script(folder, stop):
        train(model := new_model(), folder, epochs=3, callbacks=[stop, Annealing()])
        return model

    expected, _ = run_in_pieces(script, tmp_path / "unbroken", [])
    resumed, _ = run_in_pieces(script, tmp_path / "broken", [6])
    assert_identical(resumed.weights, expected.weights)
    train(resumed, tmp_path / "broken", epochs=4, callbacks=[Annealing()])  # as in a notebook
    with naming(("optimizer.learning_rate", 0.125, 0.25)):
        train(edited := new_model(0.25), tmp_path / "broken", epochs=5)
    optimizer = edited.optimizer
    settings = (
        float(optimizer.learning_rate),
        optimizer.weight_decay,
        optimizer.groups[0].rate_scale,
    )
    assert settings == (0.25, 0.5 / 16, 2 / 16)


@pytest.mark.once
def test_every_kind_of_setting_is_named(tmp_path):
    def start(epochs, decay, steps, dropout, patience, **arguments):
        optimizer = MovingAverage(SGD(CosineDecay(0.1, steps)), average_decay=decay)
        listed = [callbacks.EarlyStopping("loss", min_delta=0.5, patience=patience)]
        train(batch_norm_model(optimizer, dropout), tmp_path, epochs, callbacks=listed, **arguments)

    start(1, 0.5, 8, 0.1, 3)
    with naming(
        ("optimizer.MovingAverage.average_decay", 0.5, 0.75),
        ("optimizer.learning_rate.decay_steps", 8, 16),
        ("Dropout.rate", 0.1, 0.2),
        ("batch_size", 4, 8),
        ("EarlyStopping.patience", 3, 4),
    ):
        start(2, 0.75, 16, 0.2, 4, batch_size=8)


@pytest.mark.once
@pytest.mark.parametrize(
    ("before", "after", "cause"),
    [
        (Adam, lambda: Adam(CosineDecay(0.1, 9)), "`optimizer.learning_rate` was 0.001 and is now"),
        (Adam, lambda: Adam(amsgrad=True), "`optimizer.amsgrad` was False and is now True, and so"),
        (SGD, lambda: SGD(gradient_accumulation_steps=2), "_steps` was None and is now 2, and the"),
        (Adagrad, lambda: Adagrad(0.001, 0.5), "initial_accumulator_value` was 0.1 and is now 0.5"),
    ],
)
def test_what_cannot_take_effect_is_refused_by_name(before, after, cause, tmp_path):
    train(small_model(before()), tmp_path, epochs=1)
    with pytest.raises(ValueError, match=re.escape(cause)):
        train(small_model(after()), tmp_path, epochs=2)
    with pytest.raises(ValueError, match="`monitor` was 'loss' and is now 'val_loss'"):
        train(small_model(before()), tmp_path, 2, monitor="val_loss")
    assert train(small_model(before()), tmp_path, epochs=2).epoch == [0, 1]


@pytest.mark.once
def test_it_says_when_it_resumes_is_signalled_and_has_finished(tmp_path, capsys):
    def said():
        lines = capsys.readouterr().out.replace(str(tmp_path), "").splitlines()
        own = [line for line in lines if not re.match(r"Epoch|\d/4", line)]
        return [re.sub(r"'/[^']+\.keras'", "FILE", line) for line in own]

    model = small_model(SGD(0.1))
    with interrupted():
        train(model, tmp_path, epochs=2, callbacks=[Stop(6)], verbose=2)
    assert said() == [
        "SIGINT: saved FILE, after batch 2 of epoch 2. Run the script again to go on."
    ]
    train(model, tmp_path, epochs=3, verbose=2)
    assert said() == [
        "Resuming from FILE, after batch 2 of epoch 2.",
        "`epochs` was 2 and is now 3.",
    ]
    train(model, tmp_path, epochs=3, verbose=2)
    assert said() == [
        "The run has already finished, after epoch 3. Loading FILE; nothing is trained."
    ]
    weights, labels = snapshot(model.weights), Y.copy()
    labels[-1] += 1
    with pytest.warns(TalwegWarning, match=r"has finished, so nothing.*`data.digest` was"):
        train(model, tmp_path, epochs=3, y=labels)
    with pytest.warns(TalwegWarning, match=r"has finished.*learning_rate` was 0.1 and is now 0.2"):
        train(model := small_model(SGD(0.2)), tmp_path, epochs=3)
    assert_identical(model.weights, weights)
    assert said() == []


@pytest.mark.once
def test_as_a_plain_callback_it_takes_edits_too(tmp_path):
    def start(rate, epochs):
        model, keeper = small_model(SGD(rate)), KeepCheckpoints(tmp_path, "loss")
        listed = [callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2), keeper]
        model.fit(X, Y, epochs=epochs, initial_epoch=keeper.resume(model), callbacks=listed)
        return float(model.optimizer.learning_rate)

    assert (start(0.5, epochs=1), start(0.5, epochs=2)) == (0.25, 0.125)
    with naming(("optimizer.learning_rate", 0.5, 0.0625)):
        assert start(0.0625, epochs=3) == 0.03125
    assert KeepCheckpoints(tmp_path, "val_loss").resume(small_model(SGD(0.0625))) == 3


@pytest.mark.once
def test_a_checkpoint_without_a_record_resumes_with_its_stored_rate(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Script, "record", lambda _: {})
        train(small_model(SGD(0.25)), tmp_path, epochs=1)
    with pytest.raises(ValueError, match="learning rate is a number, and the model's is a sched"):
        train(small_model(SGD(CosineDecay(0.1, 9))), tmp_path, epochs=2)
    assert train(model := small_model(SGD(0.5)), tmp_path, epochs=2).epoch == [0, 1]
    assert np.float32(model.optimizer.learning_rate) == 0.25
