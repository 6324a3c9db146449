"""Large tables are saved, loaded and swapped where they lie. Here, small ones count as large."""

import gc
import threading
import tracemalloc
from contextlib import contextmanager

import keras
import numpy as np
import psutil
import pytest

import talweg
from support.arrays import BACKEND, assert_close, assert_identical, snapshot
from support.catalogue import in_full
from talweg._core import memory
from talweg.backend import native
from talweg.checkpoints import CheckpointError, ModelSaver, walk
from talweg.optimizers import SWA, AdamW, Lookahead, MovingAverage
from talweg.store.formats import pieces
from talweg.wrappers.averaging import weight_average

pytestmark = [pytest.mark.cpu, pytest.mark.filterwarnings("ignore::talweg.SlowPathWarning")]
ROWS, WIDTH = 10_000, 64
IDS = np.random.default_rng(0).choice([0, 5, 6, 7, 4000, ROWS - 1], 32).astype("int32")


@pytest.fixture
def in_place(monkeypatch):
    def switch_on():
        monkeypatch.setattr(memory, "FEWEST_ENTRIES", ROWS * WIDTH)
        monkeypatch.setattr(weight_average, "_ENTRIES_AT_ONCE", 1000 * WIDTH)
        for module in (pieces, walk):
            monkeypatch.setattr(module, "PIECE_SIZE", 100_000)

    return switch_on


def new_model(wrap=MovingAverage, rows=ROWS, seed=0, dtype=None):
    start = keras.initializers.RandomNormal(seed=seed)
    table = keras.layers.Embedding(rows, WIDTH, start, name="items", dtype=dtype)
    model = keras.Sequential([keras.Input((), dtype="int32"), table])
    model.compile(wrap(AdamW(0.1, 0.1, lazy=True, catch_up=True, state_dtype=dtype)), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train(model, ids=IDS, **arguments):
    model.fit(ids, np.ones((len(ids), WIDTH)), 8, shuffle=False, verbose=0, **arguments)
    return model


def state(model):
    return snapshot(model.weights + model.optimizer.variables)


def addresses(model):
    large = [v for v in model.weights + model.optimizer.variables if v.shape[1:] == (WIDTH,)]
    return {memory.on_host(native.read(v)).ctypes.data for v in large}


@pytest.mark.stack
def test_saves_and_swaps_leave_the_buffers_to_the_next_step(in_place, tmp_path):
    in_place()
    model, seen = train(new_model()), []
    keeper = talweg.callbacks.KeepCheckpoints(tmp_path, "loss", incremental=True)
    look = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.append(addresses(look.model))
    )
    gc.disable()
    try:
        train(model, epochs=3, callbacks=[talweg.callbacks.UseAverages(), keeper, look])
    finally:
        gc.enable()
    assert len(seen[0]) == 4
    assert seen[0] == seen[1] == seen[2]


@contextmanager
def without_the_collector():
    """The list that it gives ends with the shapes of the tables that only cycles still held."""
    kinds, left = (np.ndarray, type(keras.ops.zeros(1))), []
    gc.collect()
    gc.disable()
    try:
        yield left
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        held = gc.get_referents(*gc.garbage)
        left += [x.shape for x in held if isinstance(x, kinds) and ROWS in x.shape]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()


def keras_leaves_cycles():
    """On torch, Keras 3.12's operations keep their arguments in one, and so its LoRA does."""
    with without_the_collector() as left:
        keras.ops.convert_to_numpy(keras.ops.zeros((ROWS, 1)))
    return bool(left)


@pytest.mark.stack
@pytest.mark.parametrize("incremental", [in_full(False), True])
def test_nothing_piles_up_over_many_saves_without_the_collector(incremental, tmp_path):
    """Keras gives a save copies: of its own optimizer's state, and of a table with LoRA."""
    model, saver = new_model(), ModelSaver(tmp_path, incremental=incremental)
    if not keras_leaves_cycles():
        model.layers[0].enable_lora(WIDTH // 8)
    model.compile(keras.optimizers.Adam(), "mse")

    def held_after(steps):
        for step in steps:
            model.weights[-1].assign(np.full(model.weights[-1].shape, step / 8))
            saver.save_latest(model, step)
        arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
        size = sum(each.size for each in tracemalloc.take_snapshot().filter_traces([arrays]).traces)
        return size, (threading.active_count(), len(psutil.Process().open_files()))

    saver.save_latest(model, 1)
    tracemalloc.start()
    try:
        with without_the_collector() as left:
            early, late = held_after([2]), held_after(range(3, 7))
    finally:
        tracemalloc.stop()
    assert late[0] - early[0] < ROWS  # less than a byte for each row
    assert late[1] == early[1]
    assert left == []


@pytest.mark.stack
@pytest.mark.parametrize("dtype", [None, in_full("bfloat16")])
def test_a_resume_reads_into_the_variables(in_place, dtype, tmp_path):
    in_place()
    model, saver = new_model(dtype=dtype), ModelSaver(tmp_path, incremental=True)
    for step in (1, 2):
        saver.save_latest(train(model), step)
    resumed = new_model(seed=1, dtype=dtype)
    before = addresses(resumed)
    saver.resume(resumed)
    assert addresses(resumed) == before or BACKEND == "tensorflow"  # whose copies start out shared
    tracemalloc.start()
    with saver._reader.opened(saver.latest()[0]) as checkpoint:
        tracemalloc.reset_peak()
        checkpoint.load(resumed)
        peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < ROWS * WIDTH * 2
    assert_identical(state(resumed), state(model))


@pytest.mark.backend("jax", "tensorflow")
def test_a_value_that_was_read_before_a_load_stays(in_place, tmp_path):
    in_place()
    saver, model = ModelSaver(tmp_path), new_model(seed=1)
    candidate, table = saver.save_latest(new_model(), 1), model.weights[0]
    for read in (native.read, lambda variable: np.asarray(native.read(variable))):
        table.assign(np.ones(table.shape))
        held = read(table)
        saver.restore(model, candidate)
        assert np.all(np.asarray(held) == 1)
        assert_identical(model.weights, new_model().weights)


def restore_weights(saver, wrap):
    model = train(new_model(wrap, seed=1))
    saver.restore(model, saver.latest()[0], with_optimizer=False)
    return model


def grow(saver, wrap, **arguments):
    model = new_model(wrap, ROWS + 77, seed=1)
    saver.warm_start(model, saver.latest()[0], **arguments)
    return model


def reorder(saver, wrap):
    new_tokens = np.random.default_rng(0).permutation(ROWS + 77) + 3
    return grow(saver, wrap, vocabularies={"items": (np.arange(ROWS), new_tokens)})


def swap_each_epoch(saver, wrap):
    model = new_model(wrap)
    train(model, epochs=2, callbacks=[talweg.callbacks.UseAverages()])
    model.optimizer.swap_weights()
    with model.optimizer.averaged():
        pass
    model.weights[0].assign(model.weights[0] + 1)  # also the rows that the swap has passed over
    return train(model, IDS // 2, epochs=2, callbacks=[talweg.callbacks.UseAverages()])


@pytest.mark.in_turn
@pytest.mark.full("jax", "tensorflow")
@pytest.mark.parametrize(
    ("act", "wrap"),
    [
        (restore_weights, MovingAverage),
        (reorder, MovingAverage),
        (swap_each_epoch, MovingAverage),
        in_full(grow, MovingAverage),
        in_full(restore_weights, Lookahead),
        in_full(grow, Lookahead),
        in_full(swap_each_epoch, lambda inner: SWA(inner, 1, 2)),
    ],
)
def test_in_place_it_gives_what_whole_copies_give(act, wrap, in_place, tmp_path):
    saver = ModelSaver(tmp_path)
    saver.save_latest(train(new_model(wrap, seed=2)), 1)
    expected = state(train(act(saver, wrap)))
    in_place()
    actual = state(train(act(saver, wrap)))
    tables = [place for place, x in enumerate(expected) if x.shape[1:] == (WIDTH,)]
    assert_close([actual[place] for place in tables], [expected[place] for place in tables])


def test_a_swap_passes_over_the_rows_whose_average_is_their_weight(in_place):
    in_place()
    optimizer = train(new_model()).optimizer
    with optimizer.averaged():
        clocks = next(v for v in optimizer.variables if v.name.endswith("clocks")).numpy()
    assert np.flatnonzero(clocks != weight_average._EQUAL).tolist() == sorted(set(IDS))


def test_a_load_that_fails_half_way_says_so(in_place, tmp_path, monkeypatch):
    def failing(*arguments):
        raise OSError(5, "Input/output error")

    in_place()
    saver, model = ModelSaver(tmp_path), new_model()
    candidate = saver.save_latest(model, 1)
    monkeypatch.setattr("h5py.Dataset.read_direct", failing)
    for load in (saver.restore, saver.warm_start):
        with pytest.raises(CheckpointError, match=r"the model is spoilt.*Input/output"):
            load(model, candidate)


def test_the_mean_of_large_tables_goes_through_files(in_place, tmp_path):
    in_place()
    saver, models = ModelSaver(tmp_path), [new_model(seed=seed) for seed in range(4)]
    candidates = [saver.save_keep(model, step) for step, model in enumerate(models[:3])]
    tables = [model.get_weights()[0] for model in models]
    with pytest.raises(ZeroDivisionError):
        saver.average(models[3], candidates, score_fn=lambda model: 1 / 0)
    assert_identical(models[3].weights, tables[3:])
    saver.average(models[3], candidates)
    assert_close(models[3].weights, [np.mean(tables[:3], axis=0)])


@pytest.mark.once
@pytest.mark.parametrize("verbose", [0, 1])
def test_a_long_save_and_a_long_load_show_their_progress(verbose, tmp_path, monkeypatch, capsys):
    saver, model = ModelSaver(tmp_path, verbose=verbose), new_model()
    monkeypatch.setattr("talweg.store.progress.FEWEST_BYTES", 10**6)
    saver.save_latest(model, 1)
    assert not capsys.readouterr().out
    monkeypatch.setattr("talweg.store.progress.PATIENCE", 0)
    saver.restore(model, saver.save_latest(model, 2))
    shown = capsys.readouterr().out
    for text in ("Writing a checkpoint", "Checking model-", "Reading layers/", "3/3"):
        assert (text in shown) == bool(verbose)
