"""`UseAverages(optimizer=...)` on a model with two optimizers."""

import keras
import numpy as np
import pytest

from support.arrays import assert_close, assert_identical, snapshot, to_numpy
from support.gan import NOISE, REAL, Gan
from talweg import TalwegWarning
from talweg.callbacks import KeepCheckpoints, UseAverages
from talweg.callbacks.trained_part import TrainedPart
from talweg.optimizers import SGD, ExponentialMovingAverage, MovingAverage, SkipNonFinite


def averaging():
    return MovingAverage(SGD(0.1, momentum=0.5), 0.5)


def new_gan(make=averaging):
    return Gan(make(), keras.optimizers.SGD(0.1, momentum=0.5))


def averaged_by_hand(gan, epochs):
    """Trains without a swap, and returns the average of all weights, by their `id`."""
    averages = {id(weight): to_numpy(weight) for weight in gan.weights}

    def update(batch, logs):
        for weight in watcher.model.weights:
            averages[id(weight)] = (averages[id(weight)] + to_numpy(weight)) / 2

    watcher = keras.callbacks.LambdaCallback(on_train_batch_end=update)
    gan.run(epochs, callbacks=[watcher])
    return averages


@pytest.mark.full("tensorflow", "jax")
def test_the_generator_ends_on_its_averages_and_training_is_not_disturbed():
    gan, plain = new_gan(), new_gan()
    averages = averaged_by_hand(plain, 3)
    use_averages = UseAverages(NOISE, optimizer=gan.g_optimizer)
    gan.run(2, callbacks=[use_averages])
    history = gan.run(1, callbacks=[use_averages], validation_data=(NOISE, REAL)).history
    expected = [averages[id(weight)] for weight in plain.generator.trainable_weights]
    assert_close(gan.generator.trainable_weights, expected)
    assert_close(gan.critic.weights, plain.critic.weights)
    hidden = np.tanh(NOISE @ expected[0] + expected[1])
    assert_close([gan.generator.layers[1].moving_mean], [hidden.mean(axis=0)])
    error = np.mean((to_numpy(gan.generator(NOISE)) - REAL) ** 2)
    assert history["val_loss"] == [pytest.approx(error, rel=1e-5)]
    gan.g_optimizer.swap_weights()
    assert_close(gan.generator.weights, plain.generator.weights)


@pytest.mark.full
def test_evaluate_and_predict_swap_for_the_call_alone():
    gan = new_gan(lambda: SkipNonFinite(averaging()))
    gan.run()
    before, callbacks = snapshot(gan.all_state()), [UseAverages(optimizer=gan.g_optimizer)]
    with gan.g_optimizer.inner_optimizer.averaged():
        expected = to_numpy(gan.generator(NOISE))
    assert not np.allclose(expected, to_numpy(gan.generator(NOISE)))
    assert_close([gan.predict(NOISE, verbose=0, callbacks=callbacks)], [expected])
    assert_close([gan.generator.predict(NOISE, verbose=0, callbacks=callbacks)], [expected])
    loss = gan.evaluate(NOISE, REAL, verbose=0, callbacks=callbacks)
    assert loss == pytest.approx(np.mean((expected - REAL) ** 2), rel=1e-5)
    assert_identical(gan.all_state(), before)


def with_statistics():
    return ExponentialMovingAverage(SGD(0.1), False, 0.5, dynamic_decay=False)


def both_averaged():
    gan = Gan(with_statistics(), with_statistics())
    return gan, [UseAverages(optimizer=each) for each in (gan.g_optimizer, gan.others["critic"])]


@pytest.mark.full
def test_two_callbacks_each_average_their_own_network():
    (gan, callbacks), (plain, _) = both_averaged(), both_averaged()
    networks = plain.generator.weights + plain.critic.weights
    starts = snapshot(networks)
    with pytest.warns(TalwegWarning, match="non-trainable weights are not averaged"):
        averages = averaged_by_hand(plain, 2)
    gan.run(2, callbacks=callbacks)
    # These averages start from 0, where those by hand start from the weights.
    expected = [averages[id(w)] - start / 16 for w, start in zip(networks, starts, strict=True)]
    assert_close(gan.generator.weights + gan.critic.weights, expected)


@pytest.mark.in_turn
@pytest.mark.full
@pytest.mark.parametrize("refreshes", [False, True])
def test_a_resumed_run_equals_an_unbroken_one(refreshes, tmp_path):
    def run(folder, *others):
        gan, callbacks = both_averaged()
        if refreshes:
            gan = new_gan()
            callbacks = [UseAverages(NOISE, gan.g_optimizer)]
        keeper = KeepCheckpoints(tmp_path / folder, "g_loss", mode="min", save_freq=1)
        arguments = {"batch_size": 4, "epochs": 3, "verbose": 0}
        keeper.fit(gan, NOISE, REAL, callbacks=[*callbacks, *others], **arguments)
        return snapshot(gan.all_state())

    for batches in (2, 1):  # it stops between two epochs, and then within one
        countdown = iter(range(batches, -1, -1))
        crash = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs, countdown=countdown: 1 / next(countdown)
        )
        with pytest.raises(ZeroDivisionError):
            run("broken", crash)
    assert_identical(run("broken"), run("unbroken"))


@pytest.mark.full
def test_training_goes_on_from_a_weights_file_that_holds_the_averages(tmp_path):
    gan, loaded = new_gan(), new_gan()
    gan.run(callbacks=[UseAverages(NOISE, gan.g_optimizer)])
    gan.save_weights(tmp_path / "gan.weights.h5")
    loaded.others["critic"].build(loaded.critic.trainable_variables)
    loaded.load_weights(tmp_path / "gan.weights.h5")
    if not loaded.g_optimizer.built:
        with pytest.raises(ValueError, match="First call its `build`"):
            loaded.run(callbacks=[UseAverages(NOISE, loaded.g_optimizer)])
        loaded.g_optimizer.build(loaded.generator.trainable_variables)
    for each in (gan, loaded):
        each.run(callbacks=[UseAverages(NOISE, each.g_optimizer)])
    assert_identical(loaded.weights, gan.weights)


@pytest.mark.full
def test_an_optimizer_that_is_loaded_before_its_weights_still_follows_them(tmp_path):
    gan, loaded = new_gan(), new_gan()
    gan.run(callbacks=[UseAverages(optimizer=gan.g_optimizer)])
    gan.save_weights(tmp_path / "gan.weights.h5")
    loaded.run(3)
    loaded.load_weights(tmp_path / "gan.weights.h5")
    assert_identical(loaded.all_state(), gan.all_state())
    loaded.generator.weights[0].assign(np.ones((2, 3)))
    loaded.g_optimizer.swap_weights()
    assert_identical(loaded.generator.weights[:1], [np.ones((2, 3))])


@pytest.mark.once
def test_an_optimizer_of_no_one_network_has_the_statistics_of_its_own_layers():
    gan, optimizer = new_gan(), averaging()
    optimizer.build(gan.generator.trainable_weights + gan.critic.layers[0].weights)
    part, theirs = TrainedPart(gan, optimizer), gan.critic.layers[1].moving_mean
    assert part.network is gan
    assert [w.path for w in part.non_trainable_weights] == [
        w.path for w in gan.generator.non_trainable_weights
    ]
    with part.sparing_others():
        theirs.assign([1, 2, 3])
    assert to_numpy(theirs).tolist() == [0, 0, 0]


@pytest.mark.once
def test_the_wrong_optimizer_is_refused():
    gan = new_gan()
    with pytest.raises(ValueError, match="`optimizer` must be an averaging one"):
        UseAverages(optimizer=gan.others["critic"])
    with pytest.raises(ValueError, match="pass an optimizer as `optimizer=`"):
        UseAverages(gan.g_optimizer)
    for optimizer, cause in [
        (None, "pass it as `optimizer=`"),
        (new_gan().g_optimizer, "trains no weight of the model"),
        (averaging(), "has made no update"),
    ]:
        with pytest.raises(ValueError, match=cause):
            gan.predict(NOISE, verbose=0, callbacks=[UseAverages(optimizer=optimizer)])
