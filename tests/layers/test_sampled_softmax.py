"""`SampledSoftmax` against TensorFlow's loss and NumPy, and in whole runs."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, snapshot, tensor, to_numpy
from support.catalogue import in_full
from support.models import Fixed
from talweg.layers import SampledSoftmax, SparseEmbedding, sampled_softmax, sampling

ROWS, WIDTH = 30, 4
RANDOM = np.random.default_rng(0)
TABLE, QUERIES = RANDOM.normal(size=(ROWS, WIDTH)), RANDOM.normal(size=(2, 5, WIDTH))
LABELS = RANDOM.integers(1, ROWS, (2, 5), "int32")
COUNTS = np.arange(ROWS) ** 2 + 1


def new_layer(frequencies=None, num_sampled=20, seed=3, **arguments):
    embedding = keras.layers.Embedding(ROWS, WIDTH, weights=TABLE, **arguments)
    return SampledSoftmax(embedding, num_sampled, frequencies, seed)


def exact_losses(first_id=0):
    scores = QUERIES @ TABLE.T
    of_labels = np.take_along_axis(scores, LABELS[..., None], -1)[..., 0]
    return np.log(np.exp(scores[..., first_id:]).sum(-1)) - of_labels


def next_draw(layer):
    """Those of a twin with the same seed."""
    layer.build(QUERIES.shape, LABELS.shape)
    return to_numpy(layer._draw()).astype("int64")


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("frequencies", [None, COUNTS], ids=["uniform", "by frequency"])
def test_the_loss_and_its_gradients_are_tensorflow_s(frequencies):
    import tensorflow as tf

    layer, drawn = new_layer(frequencies), next_draw(new_layer(frequencies))
    assert np.isin(LABELS, drawn).any()
    chances = np.ones(ROWS) if frequencies is None else frequencies
    expected_counts = tensor(20 * chances / chances.sum()).numpy()
    labels, queries, table = LABELS.reshape(-1, 1), tensor(QUERIES), tensor(TABLE)
    with tf.GradientTape(persistent=True) as tape:
        tape.watch([queries, table])
        ours = layer(queries, LABELS, training=True)
        # TensorFlow takes out only one of an id's repeated hits, so it gets each id once.
        distinct, repeats = np.unique(drawn, return_counts=True)
        sampled = distinct, expected_counts[labels], expected_counts[distinct] / tensor(repeats)
        theirs = tf.nn.sampled_softmax_loss(
            *(table, tf.zeros(ROWS), labels.astype("int64"), tf.reshape(queries, (-1, WIDTH))),
            *(len(distinct), ROWS),
            sampled_values=sampled,
        )
    gradients = tape.gradient(ours, [queries, layer.embedding.embeddings])
    assert isinstance(gradients[1], tf.IndexedSlices)
    assert_close(
        [tf.reshape(ours, [-1]), *map(tf.convert_to_tensor, gradients)],
        [theirs, *map(tf.convert_to_tensor, tape.gradient(theirs, [queries, table]))],
        atol=1e-5,
    )


@pytest.mark.parametrize("frequencies", [None, COUNTS], ids=["uniform", "by frequency"])
def test_the_sampled_loss_by_numpy(frequencies):
    drawn = next_draw(new_layer(frequencies))
    weights = np.exp(QUERIES @ TABLE.T) / (1 if frequencies is None else frequencies)
    of_labels = np.take_along_axis(weights, LABELS[..., None], -1)[..., 0]
    others = (weights[..., drawn] * (drawn != LABELS[..., None])).sum(-1)
    ours = new_layer(frequencies)(QUERIES, LABELS, training=True)
    assert_close([ours], [np.log1p(others / of_labels)], atol=1e-5)


@pytest.mark.parametrize("frequencies", [None, COUNTS * (np.arange(ROWS) != 7)], ids=["all", "own"])
def test_ids_are_drawn_by_their_chances_and_never_padding(frequencies):
    drawn = next_draw(new_layer(frequencies, num_sampled=200_000, mask_zero=True))
    chances = (np.ones(ROWS) if frequencies is None else frequencies) * (np.arange(ROWS) > 0)
    expected = len(drawn) * chances / chances.sum()
    assert np.all(np.abs(np.bincount(drawn, minlength=ROWS) - expected) <= 4 * np.sqrt(expected))


@pytest.mark.once
def test_the_rarest_of_a_million_ids_has_a_ticket():
    tickets = sampling.last_tickets(np.arange(1.0, 10**6) ** -2, first_id=0)
    assert (np.diff(tickets).min(), tickets[-1]) == (1, sampling.TICKETS)


@pytest.fixture
def small_pieces(monkeypatch):
    monkeypatch.setattr(sampled_softmax, "_SCORES_AT_ONCE", 1)
    monkeypatch.setattr(sampled_softmax, "_FEWEST_ROWS_AT_ONCE", 7)


class Ranking(keras.Model):
    def __init__(self, softmax):
        super().__init__()
        self.softmax = softmax

    def call(self, inputs):
        return self.softmax(*inputs), *self.softmax.top_k(inputs[0], 9)


@pytest.mark.usefixtures("small_pieces")
@pytest.mark.parametrize("first_id", [0, 1])
@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.stack
def test_outside_training_it_is_exact_in_pieces(first_id, is_compiled):
    model = Ranking(new_layer(COUNTS, mask_zero=bool(first_id)))
    inputs = tensor(QUERIES), tensor(LABELS, "int32")
    losses, scores, ids = model.predict_on_batch(inputs) if is_compiled else model(inputs)
    expected = QUERIES @ TABLE[first_id:].T
    assert_close([losses, scores], [exact_losses(first_id), -np.sort(-expected)[..., :9]], 1e-5)
    assert_identical([ids], [np.argsort(-expected)[..., :9] + first_id])


def test_padding_and_negative_labels_have_no_loss():
    labels = np.where([[1, 1, 1, 0, 0]] * 2, LABELS, [0, 0, 0, 0, -1]).astype("int32")
    losses = new_layer(mask_zero=True)(QUERIES, labels)
    assert_close([losses], [exact_losses(first_id=1) * (labels > 0)], atol=1e-5)


def new_model(layer=keras.layers.Embedding, rows=ROWS, frequencies=None):
    history, following = (keras.Input((3,), dtype="int32") for _ in range(2))
    items = layer(rows, WIDTH, Fixed(), mask_zero=True, name="items")
    queries = keras.layers.Dense(WIDTH, kernel_initializer=Fixed())(items(history))
    softmax = SampledSoftmax(items, 8, frequencies, seed=1, name="softmax")
    model = keras.Model([history, following], softmax(queries, following))
    model.compile(talweg.optimizers.LazyAdam(0.05, catch_up=True), itself)
    return model


@keras.saving.register_keras_serializable("tests")
def itself(_, losses):
    return losses


def walks(count=64):
    """Each id is followed by the next. The last place is padding."""
    history = np.random.default_rng(1).integers(1, ROWS - 1, (count, 3), "int32") * [1, 1, 0]
    return [history.astype("int32"), history.astype("int32") + 1], np.zeros((count, 3))


def test_the_mean_leaves_out_masked_queries():
    model, (x, y) = new_model(), walks()
    losses = model.predict_on_batch(x)
    assert not losses[:, 2].any()
    assert model.evaluate(x, y, verbose=0) == pytest.approx(losses[:, :2].mean(), rel=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("layer", [keras.layers.Embedding, in_full(SparseEmbedding)])
@pytest.mark.parametrize("policy", [None, in_full("mixed_bfloat16")])
@pytest.mark.full("tensorflow")
def test_a_large_tied_table_stays_on_the_kernel_and_learns(layer, policy):
    keras.mixed_precision.set_global_policy(policy or "float32")
    try:
        model = new_model(layer, 200_000, 1.0 * (np.arange(200_000) < ROWS))
    finally:
        keras.mixed_precision.set_global_policy("float32")
    losses = model.fit(*walks(), batch_size=16, epochs=12, verbose=0).history["loss"]
    assert losses[-1] < losses[0] / 2
    assert [each.path for each in model.optimizer.table_paths()] == ["kernel"]


@pytest.mark.full
def test_a_saved_model_still_has_one_table(tmp_path):
    (model := new_model(frequencies=COUNTS)).save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.get_layer("softmax").embedding is loaded.get_layer("items")
    for each in (model, loaded):
        each.fit(*walks(), batch_size=16, shuffle=False, verbose=0)
    assert_identical(loaded.weights, model.weights)


@pytest.mark.full
def test_the_draws_resume_exactly(tmp_path):
    def run(folder, stop_after=None):
        def crash(batch, logs):
            if batch == stop_after:
                raise InterruptedError

        model = new_model(frequencies=COUNTS)
        keeper = talweg.callbacks.KeepCheckpoints(
            folder, "loss", keep_best=0, save_freq=1, incremental=True
        )
        callbacks = [keras.callbacks.LambdaCallback(on_train_batch_begin=crash)]
        keeper.fit(model, *walks(), batch_size=16, epochs=1, verbose=0, callbacks=callbacks)
        return snapshot(model.weights)

    with pytest.raises(InterruptedError):
        run(tmp_path / "killed", stop_after=2)
    assert_identical(run(tmp_path / "killed"), run(tmp_path / "unbroken"))


def test_a_long_table_is_ranked_through_its_blocks():
    table = np.random.default_rng(0).normal(size=(3001, WIDTH)).astype("float32")
    table[100:110] = 9 * QUERIES[0, 0] * np.linspace(1, 2, 10)[:, None]  # neighbours
    table[5::93][:8] = 9 * QUERIES[0, 1] * np.linspace(1, 2, 8)[:, None]  # all in one block
    embedding = keras.layers.Embedding(*table.shape, weights=table)
    _, ids = SampledSoftmax(embedding, 5).top_k(QUERIES, 6)
    assert_close([ids], [np.argsort(-QUERIES @ table.T)[..., :6]], 0)


def quantized():
    layer = new_layer()
    layer.embedding.quantize("int8")
    return layer


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: SampledSoftmax(keras.layers.Dense(2), 5), "a `keras.layers.Embedding`"),
        (lambda: quantized().top_k(QUERIES, 1), "cannot be quantized.*int8"),
        (lambda: new_layer(num_sampled=0), "num_sampled=0"),
        (lambda: new_layer([1, 2]), r"30 rows.*shape=\(2,\)"),
        (lambda: new_layer(COUNTS - 3), r"frequencies\[0\]=-2"),
        (lambda: new_layer(np.eye(ROWS)[0], mask_zero=True), "not padding"),
        (lambda: new_layer()(QUERIES[..., :3], LABELS), r"as wide.*\(2, 5, 3\)"),
        (lambda: new_layer()(QUERIES, LABELS[0]), "one label for each query"),
        (lambda: new_layer()(QUERIES, LABELS * 1.0), "must be integers"),
        (lambda: new_layer(mask_zero=True).top_k(QUERIES, ROWS), "at most the number of ids, 29"),
    ],
)
def test_bad_input(use, message):
    with pytest.raises(ValueError, match=message):
        use()
