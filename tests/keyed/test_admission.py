"""Who gets a row: random streams against a dict, by the kernel and by the other path."""

import zlib
from collections import Counter

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, to_numpy
from support.keyed import rows_of, seeded_layer
from talweg.kernels.places import TURN
from talweg.keyed.directory import Directory, digits_of
from talweg.layers import KeyedEmbedding

IGNORE_ROOM = pytest.mark.filterwarnings("ignore:.* has no room:talweg.TalwegWarning")
ODD_IDS = [0, -1, 1, 2**32, 2**32 + 1, -(2**63), 2**31]


@pytest.fixture(params=["kernel", "operations"])
def path(request, monkeypatch):
    if request.param == "operations":
        monkeypatch.setattr(Directory, "why_no_kernel", lambda self: "of this test")
    return request.param


def stepper(layer):
    """A compiled training call, from ids to the rows that it has looked up."""
    layer.embeddings.assign(np.arange(len(layer.embeddings.numpy()))[:, None])
    call = lambda keys: layer(keys, training=True)  # noqa: E731
    if BACKEND == "tensorflow":
        import tensorflow as tf

        call = tf.function(call, input_signature=[tf.TensorSpec((None, 2), "int32")])
    elif BACKEND == "jax":
        import jax

        pure = jax.jit(lambda *given: layer.stateless_call(*given, training=True))

        def call(keys):
            state = layer.non_trainable_variables
            rows, new = pure([layer.embeddings.value], [v.value for v in state], keys)
            for variable, value in zip(state, new, strict=True):
                variable.assign(value)
            return rows

    return lambda ids: to_numpy(call(talweg.keys(ids)))[:, 0].astype("int64")


def stream(seed, steps, batch=24):
    random = np.random.default_rng(seed)
    for step in range(steps):
        ids = (random.zipf(1.5, batch) % 30 + step) * 0x1234567_89AB
        yield np.where(random.random(batch) < 0.2, random.choice(ODD_IDS, batch), ids)


@pytest.mark.parametrize("admit_after", [1, 3])
def test_a_stream_with_evictions_against_a_dict(path, admit_after):
    layer = seeded_layer(300, 1, admit_after=admit_after, padding_key=-1)
    step, counts, last_seen, rows, evicted = stepper(layer), Counter(), {}, {}, 0
    for now, ids in enumerate(stream(admit_after, 40), 1):
        looked_up = step(ids)
        counts.update(ids[ids != -1].tolist())
        last_seen |= dict.fromkeys(ids.tolist(), now)
        for key, row in zip(ids.tolist(), looked_up, strict=True):
            if counts[key] >= admit_after:
                assert rows.setdefault(key, row) == row < 300
            else:
                assert row == 300 + (key == -1)
        assert len(set(rows.values())) == len(rows)
        if now % 10 == 0:
            gone = [key for key in rows if now - last_seen[key] >= 4 or counts[key] < 4]
            assert layer.evict(None, idle_steps=4, min_count=4) == len(gone) > 0
            for key in gone:
                del rows[key], counts[key]
            evicted += len(gone)
            layer.embeddings.assign(np.arange(len(layer.embeddings.numpy()))[:, None])
    assert rows_of(layer, list(last_seen)).tolist() == [rows.get(key, -1) for key in last_seen]
    assert layer.usage() == (300, len(rows), len(rows) + evicted, 0, evicted, 40)
    assert sorted(layer.keys_and_vectors()[0]) == sorted(rows)


@IGNORE_ROOM
@pytest.mark.parametrize(
    ("capacity", "admit_after", "checksum"),
    [(5, 1, 2869431432), (40, 2, 48589299), (70, 1, 3222367940)],
)
def test_a_crowded_table_is_the_same_on_every_path_and_back_end(
    path, capacity, admit_after, checksum
):
    """Stored tables depend on the hash, so these checksums must never change."""
    layer = seeded_layer(capacity, 1, admit_after=admit_after)
    step, random, refused = stepper(layer), np.random.default_rng(0), 0
    for number in range(12):
        ids = random.integers(-capacity, capacity, 48) * 2**31
        step(ids)
        held = layer.weights[1].numpy()
        placed = held[held[:, 3] > 0, :2].copy().view("int64")
        refused += np.count_nonzero(~np.isin(ids, placed))
        if number % 3 == 1:
            layer.evict(None, keep_free=0.4)
    assert layer.usage().refused == refused > 0
    assert not held[capacity:].any()
    assert zlib.crc32(held.tobytes()) == checksum


@pytest.mark.cpu
@IGNORE_ROOM
def test_three_quarters_full_it_refuses_under_one_key_in_a_thousand():
    layer = seeded_layer(20_000, 1)
    step, batches = stepper(layer), iter(np.arange(10**5).reshape(-1, 200))
    for _ in range(100):  # from full, which leaves the room least even
        step(next(batches))
    assert layer.usage().size > 19_500
    before = layer.usage().refused
    for _ in range(200):
        layer.evict(None, keep_free=0.255)
        step(next(batches))
    assert layer.usage().size > 15_050
    assert layer.usage().refused - before < 40_000 / 1000
    assert sum(v.numpy().nbytes for v in layer.non_trainable_weights) < 16.1 * 20_000


def test_strangers_never_push_an_admitted_key_out_and_take_no_more_memory(path):
    layer = seeded_layer(16, 1, admit_after=2)
    step = stepper(layer)
    rows = step([1, 1, 2, 2])
    for first in range(100, 200, 4):
        assert (step(np.arange(first, first + 4)) == 16).all()
    assert (step([2, 2, 1, 1]) == rows[::-1]).all()
    assert (step([100, 199, 1, 1])[:2] < 16).tolist() == [False, True]  # the first is forgotten


def test_the_clock_and_the_counts_last_beyond_an_int32(path):
    layer = seeded_layer(16, 1)
    step, (_, places, tallies) = stepper(layer), layer.weights
    tallies.assign(digits_of([3 * TURN - 2, 0, 0]))
    for ids in ([1, 1], [2, 2], [3, 3], [4, 4]):
        step(ids)
    places.assign(np.where(places.numpy() == [9, 9, 2, 9], TURN - 1, places.numpy()))
    step([4, 4])
    assert (places.numpy()[:, 2].max(), layer.usage().steps) == (TURN, 3 * TURN + 3)
    assert layer.evict(None, idle_steps=3) == 2
    assert (rows_of(layer, [1, 2, 3, 4]) >= 0).tolist() == [False, False, True, True]


@pytest.mark.parametrize(("order", "left"), [("idle", [3, 4]), ("count", [1, 4])])
def test_room_is_made_in_the_order_asked_for(order, left):
    layer = seeded_layer(4, 1)
    for ids in ([1, 1, 1], [2, 2, 4], [3, 4, 4]):
        layer(talweg.keys(ids), training=True)
    assert layer.evict(None, keep_free=0.5, order=order) == 2
    assert sorted(layer.keys_and_vectors()[0]) == left
    assert layer.evict(None, keep_free=0.5, order=order) == 0


def test_plain_ids_of_any_rank_are_the_same_keys_and_padding_is_masked():
    ids = np.array([[[5, 0], [-7, 5]], [[0, 0], [2**31 - 1, 0]]], "int32")
    plain, keyed = (seeded_layer(32, padding_key=0, plain_ids=flag) for flag in (True, False))
    for training in (False, True, False):
        ours, theirs = plain(ids, training=training), keyed(talweg.keys(ids), training=training)
        np.testing.assert_array_equal(to_numpy(ours), to_numpy(theirs))
        for vectors in (ours, theirs):
            np.testing.assert_array_equal(to_numpy(vectors._keras_mask), ids != 0)
    assert sorted(plain.keys_and_vectors()[0]) == [-7, 5, 2**31 - 1]
    assert ((to_numpy(plain.rows_of(ids)) >= 0) == (ids != 0)).all()
    text = KeyedEmbedding(8, 2, padding_key="")(keras.Input((None, 2), dtype="int32"))
    assert (text.shape, text._keras_mask.shape) == ((None, None, 2), (None, None))


def test_no_keys_and_a_single_one():
    layer = seeded_layer(8)
    for training in (True, False):
        assert tuple(layer(talweg.keys([]), training=training).shape) == (0, 3)
        assert tuple(layer(talweg.keys("a"), training=training).shape) == (3,)


def recomputed_layer():
    with keras.RematScope("full"):
        return KeyedEmbedding(4, 2)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: KeyedEmbedding(0, 2), "capacity=0"),
        (lambda: KeyedEmbedding(4, 2, admit_after=0), "admit_after=0"),
        (lambda: KeyedEmbedding(4, 2, padding_key=0.0), r"padding_key=0\.0"),
        (lambda: KeyedEmbedding(4, 2, padding_key="", plain_ids=True), "padding_key=''"),
        (lambda: KeyedEmbedding(4, 2)(keras.Input((2,))), "dtype=float32"),
        (lambda: KeyedEmbedding(4, 2)(np.arange(3, dtype="int32")), r"plain_ids.*\(3,\)"),
        (lambda: KeyedEmbedding(4, 2, plain_ids=True)(np.array([2**40])), f"the id {2**40}"),
        (lambda: KeyedEmbedding(4, 2, plain_ids=True)(keras.Input((), dtype="int64")), "int64"),
        (lambda: seeded_layer(4, plain_ids=True).rows_of([2**40]), f"the id {2**40}"),
        (recomputed_layer, "RematScope"),
        (lambda: KeyedEmbedding(4, 2).usage(), "no table yet"),
        (lambda: seeded_layer(4).evict(None), "Say which keys"),
        (lambda: seeded_layer(4).evict(None, 3, order="count"), "order='count'"),
        (lambda: seeded_layer(4).evict(100), "optimizer=100"),
        (lambda: seeded_layer(4).evict(keras.optimizers.SGD(), 3), "is not built with"),
    ],
)
def test_bad_input_is_named(use, message):
    with pytest.raises(ValueError, match=message):
        use()


@pytest.mark.cpu
def test_the_kernel_is_what_runs_on_a_cpu(monkeypatch):
    monkeypatch.setattr(Directory, "_admit_by_operations", None)
    assert (stepper(seeded_layer(8, 1))([3, 4, 3]) == [0, 1, 0]).all()
