"""The callbacks that an optimizer needs."""

import keras
import pytest

import talweg
from support.catalogue import NESTED, wrap
from support.models import batch_norm_model, data, fit
from talweg._core import keras_versions
from talweg.callbacks import needed_by
from talweg.optimizers import SGD, EpochAdam, Monitored, Partition, PowerSign
from talweg.schedules import Join, WarmupLinear


def names(optimizer):
    return " ".join(type(callback).__name__ for callback in needed_by(optimizer))


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: keras.optimizers.Adam(WarmupLinear(1.0, total_steps=5)), ""),
        (lambda: keras.optimizers.Adam(Join([1.0, WarmupLinear(1.0)], [5])), "RunLength"),
        (lambda: talweg.addons.optimizers.SGDW(WarmupLinear(0.5)), "RunLength"),
        (lambda: PowerSign(sign_decay=WarmupLinear(1.0)), "RunLength"),
        (lambda: wrap(NESTED, SGD()), "UseAverages"),  # its clock moves by itself
        (lambda: wrap("KerasLossScale-Monitored-Lookahead", SGD()), "LogOptimizer"),
        (
            lambda: Partition({"a": wrap("SWA", SGD()), "b": EpochAdam()}, SGD(WarmupLinear(1.0))),
            "UseAverages AdvanceEpoch RunLength",
        ),
    ],
)
def test_it_looks_through_wrappers_parts_and_schedules(make, expected):
    assert names(make()) == expected


def test_a_config_trains_with_all_that_it_asks_for():
    optimizer = talweg.config.load(
        """
        optimizer: {type: sgd}
        learning_rate: {type: warmup_linear, warmup_linear: {peak_rate: 0.5}}
        epoch_clock: true
        ema: true
        monitored: true
        """
    ).build_optimizer()
    model, (x, _) = batch_norm_model(optimizer), data(8, seed=5)
    fit(model, size=4, epochs=2, callbacks=needed_by(optimizer, refresh_data=x))
    assert model.history.history["learning_rate"] == [0.5, 0.25]
    assert optimizer.inner_optimizer.swapped
    for layer in model.layers[:3]:
        x = layer(x)
    mean = keras.ops.convert_to_numpy(x).mean(0)
    assert model.get_layer("norm").moving_mean.numpy() == pytest.approx(mean, abs=1e-6)


@pytest.mark.once
def test_what_it_cannot_serve_is_said():
    with pytest.raises(ValueError, match="optimizer='adam'"):
        needed_by("adam")
    with pytest.warns(talweg.TalwegWarning, match="around the whole"):
        assert names(Partition({"a": Monitored(SGD())}, SGD())) == ""


@pytest.mark.once
@pytest.mark.skipif(keras_versions.VERSION < (3, 15), reason="Keras has no MultiOptimizer yet")
def test_parts_that_a_function_gives_are_known_after_the_build():
    part = SGD(WarmupLinear(1.0))
    optimizer = keras.optimizers.MultiOptimizer(lambda variable: part)
    with pytest.raises(ValueError, match=r"optimizer\.build"):
        needed_by(optimizer)
    optimizer.build([keras.Variable([1.0])])
    assert names(optimizer) == "RunLength"
