"""The batches that are still accumulated when `fit` ends."""

import keras
import pytest

from support.arrays import assert_close
from support.catalogue import wrap
from support.models import data, fit, small_model
from talweg import TalwegWarning
from talweg.callbacks import ApplyPending, KeepCheckpoints, needed_by
from talweg.optimizers import SGD, AdamW, MovingAverage, Partition
from talweg.schedules import WarmupCosine

pytestmark = pytest.mark.filterwarnings("error:`fit` has ended with")
OPTIMIZERS = {
    "lazy": lambda **steps: AdamW(0.1, 0.1, lazy=True, catch_up=True, global_clipnorm=0.5, **steps),
    "averaged": lambda **steps: MovingAverage(SGD(WarmupCosine(0.1, warmup=0), **steps), 0.5),
    "wrapped": lambda **steps: wrap("LossScaleOptimizer-SkipNonFinite", SGD(0.1, **steps)),
    "parts": lambda **steps: Partition({"head": SGD(0.1)}, AdamW(0.1, lazy=True), **steps),
    "Keras's": lambda **steps: keras.optimizers.SGD(0.1, momentum=0.5, **steps),
}


@pytest.mark.full("jax", "tensorflow")
@pytest.mark.in_turn
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_they_make_the_update_that_a_short_last_batch_would(kind):
    ours = small_model(OPTIMIZERS[kind](gradient_accumulation_steps=4))
    fit(ours, size=28, batch_size=4, callbacks=[*needed_by(ours.optimizer), ApplyPending()])
    theirs = small_model(OPTIMIZERS[kind]())
    fit(theirs, size=28, batch_size=16, callbacks=needed_by(theirs.optimizer))
    assert_close(ours.weights, theirs.weights)


@pytest.mark.once
def test_without_the_callback_one_warning_gives_their_count(tmp_path):
    model = small_model(MovingAverage(SGD(gradient_accumulation_steps=8)))
    with pytest.warns(TalwegWarning, match="ended with 5 of the 8 batches") as caught:
        fit(model, size=28, epochs=3)
    assert sum("of the 8" in str(warning.message) for warning in caught) == 1
    fit(model, size=12)
    model = small_model(keras.optimizers.SGD(gradient_accumulation_steps=8))
    with pytest.warns(TalwegWarning, match="ended with 6 of the 8 batches"):
        KeepCheckpoints(tmp_path, "loss").fit(model, *data(), batch_size=4, verbose=0)


@pytest.mark.once
def test_what_it_cannot_serve_is_refused_before_training():
    parts = [SGD(gradient_accumulation_steps=steps) for steps in (2, 3)]
    with pytest.raises(ValueError, match=r"gradient_accumulation_steps=\[2, 3\]"):
        fit(small_model(Partition({"head": parts[0]}, parts[1])), callbacks=[ApplyPending()])
    with pytest.raises(ValueError, match="no known length"):
        small_model("sgd").fit(
            (batch for batch in [data()]), shuffle=False, callbacks=[ApplyPending()]
        )
