"""What the workers of tests/backend/test_shared_runs.py do. One process can do the same alone."""

import json
import os
import signal
from contextlib import contextmanager
from pathlib import Path

import keras
import numpy as np
import pytest

import talweg
from support import keyed
from support.arrays import BACKEND, assert_identical, to_numpy
from support.models import Fixed
from support.workers import COUNT, RANK
from talweg.callbacks import KeepCheckpoints
from talweg.checkpoints import CheckpointError
from talweg.optimizers import AdamW, MovingAverage

ROWS, BATCH = 600, 12
LAYOUTS = ("replicated", "sharded") if BACKEND == "jax" else ("replicated",)
WHOLE = {"incremental": False, "best_weights_only": True}
SHARDING = {"sharded": ("model", None), "by_column": (None, "model")}


@contextmanager
def laid_out(layout, replicas=None):
    """On JAX the batch is shared out along the table's own axis, unless there are `replicas`."""
    distribution = keras.distribution
    if BACKEND == "jax" and COUNT > 1:
        devices = len(distribution.list_devices())
        shape, names = (
            ((replicas, devices // replicas), ["batch", "model"])
            if replicas
            else ((devices,), ["model"])
        )
        layouts = distribution.LayoutMap(distribution.DeviceMesh(shape, names))
        layouts[".*(table|items)/embeddings"] = SHARDING.get(layout, (None, None))
        parallel = distribution.ModelParallel(layout_map=layouts, batch_dim_name=names[0])
        distribution.set_distribution(
            parallel if layout in SHARDING else distribution.DataParallel()
        )
    yield
    distribution.set_distribution(None)


def new_model(rows=ROWS, is_noisy=False):
    """If noisy, it has state that each of DDP's workers has for itself."""
    keras.utils.set_random_seed(1)
    ids = keras.Input((3,), dtype="int32")
    table = talweg.layers.SparseEmbedding(rows, 6, Fixed(), name="table")
    x = keras.layers.Flatten()(table(ids))
    if is_noisy:
        x = keras.layers.Dropout(0.25)(keras.layers.BatchNormalization(momentum=0.5)(x))
    model = keras.Model(ids, keras.layers.Dense(1, kernel_initializer=Fixed(), name="head")(x))
    rate = talweg.schedules.WarmupCosine(0.05, warmup=2)
    inner = AdamW(rate, weight_decay=0.1, lazy=True, catch_up=True, global_clipnorm=1.0)
    model.compile(MovingAverage(inner, 0.75), "mse", metrics=["mae"])
    return model


def data(size, seed):
    generator = np.random.default_rng(seed)
    ids = generator.integers(0, ROWS // 10, (size, 3), dtype="int32") * 10
    return ids, generator.normal(size=(size, 1)).astype("float32")


def whole(variable):
    if BACKEND == "jax" and not variable.value.is_fully_addressable:
        from jax.experimental import multihost_utils

        return multihost_utils.process_allgather(variable.value, tiled=True)
    return to_numpy(variable)


def state_of(model):
    return [np.array(whole(each)) for each in (*model.weights, *model.optimizer.variables)]


class AtBatch(keras.callbacks.Callback):
    """One worker does this, after so many batches of this call."""

    def __init__(self, count, action, rank=COUNT - 1):
        super().__init__()
        self.left, self.action, self.rank = count, action, rank

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if self.left == 0 and self.rank == RANK:
            self.action()


def train(folder, model=None, callbacks=(), epochs=3, **options):
    """Neither the last batch nor that of the validation divides among the workers."""
    model = model or new_model()
    options = {"save_freq": 2, "keep_best": 2, "incremental": True} | options
    history = KeepCheckpoints(folder, **options).fit(
        model,
        *data(53, 0),
        batch_size=BATCH,
        epochs=epochs,
        validation_data=data(29, 1),
        validate_every=3,
        callbacks=[talweg.callbacks.RunLength(), talweg.callbacks.UseAverages(), *callbacks],
        verbose=0,
    )
    return [*state_of(model), *(history.history[name] for name in ("loss", "val_loss", "val_mae"))]


def train_until_signal(folder, batches, model=None, **options):
    """The signal's own handler returns, so that the process lives on."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    send = AtBatch(batches, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit) as ending:
        train(folder, model, [send], **options)
    assert ending.value.code == 128 + signal.SIGTERM


def note(name, arrays):
    np.savez(f"{name}-{RANK}", *arrays)


def unbroken_and_stopped():
    for layout in LAYOUTS:
        with laid_out(layout):
            note(layout, train(f"{layout}", model := new_model()))
            assert [path.path for path in model.optimizer.table_paths()] == ["kernel"]
            train_until_signal(f"{layout}-begun", 7)
            unbroken = train(f"{layout}-noisy", new_model(is_noisy=True), **WHOLE)
            for batches in (1, 4, 3):  # within an epoch, at its end, and before a validation
                train_until_signal(f"{layout}-stopped", batches, new_model(is_noisy=True))
            assert_identical(train(f"{layout}-stopped", new_model(is_noisy=True)), unbroken)


def going_on_from_others():
    for folder in sorted(Path().glob("*-begun")):
        with laid_out(LAYOUTS[-1]):
            note(folder.name, train(folder))


def table_of(model):
    return whole(model.get_layer("table").embeddings)


def saving_by_hand():
    for layout in (*LAYOUTS, "by_column")[: 3 if BACKEND == "jax" else 1]:
        with laid_out(layout, replicas=2 if layout == "by_column" else None):
            trained = train(f"{layout}-run", model := new_model(), epochs=1)
            note(f"{layout}-trained", trained)
            saver = talweg.checkpoints.ModelSaver(layout)
            saved = saver.save_latest(model, 5)
            assert (saved is None) == (RANK > 0 and layout == "replicated")
            assert saver.resume(new_model()) == 5  # which waits for the first worker
            saver.restore(restored := new_model(), saver.latest()[0])
            assert_identical(state_of(restored), state_of(model))
            saver.warm_start(grown := new_model(rows=ROWS + 12), saver.latest()[0])
            assert_identical([table_of(grown)[:ROWS]], [table_of(model)])
            assert_identical([table_of(grown)[ROWS:]], [table_of(new_model(ROWS + 12))[ROWS:]])


def with_best_and_phases():
    x, y = data(48, 0)
    with laid_out(LAYOUTS[-1]):
        model, keeper = new_model(), KeepCheckpoints("days", keep_best=1)
        listed = [talweg.callbacks.RunLength(), keras.callbacks.EarlyStopping(patience=1)]
        for day in ("monday", "tuesday"):
            options = {"validation_split": 0.25, "callbacks": listed, "verbose": 0, "epochs": 3}
            keeper.fit(model, x, y, batch_size=BATCH, phase=day, restore_best=True, **options)
    return state_of(model)


def with_own_batches():
    x, y = (z.reshape(4, COUNT, BATCH // COUNT, -1)[:, RANK] for z in data(4 * BATCH, 0))

    class Own(keras.utils.PyDataset):
        num_batches = len(x)

        def __getitem__(self, index):
            return x[index], y[index]

    with laid_out(LAYOUTS[-1]):
        options = {"validation_data": Own(), "callbacks": [talweg.callbacks.RunLength()]}
        KeepCheckpoints("own").fit(model := new_model(), Own(), epochs=2, verbose=0, **options)
    return state_of(model)


def with_keys():
    """Every replica sees the global batch's keys on JAX."""
    with laid_out("replicated"):
        model = keyed.keyed_model(MovingAverage(talweg.optimizers.LazyAdam(0.1)))
        evict = talweg.callbacks.EvictRows(2, keep_free=0.75)
        options = {"batch_size": 8, "shuffle": False, "callbacks": [evict], "verbose": 0}
        KeepCheckpoints("keys", "loss", save_freq=2).fit(model, *keyed.drifting(48), **options)
    assert model.get_layer("items").usage().evicted > 0
    return state_of(model)


def in_chunks():
    with laid_out("sharded"):
        initializer = talweg.initializers.InChunks(keras.initializers.RandomNormal(seed=3))
        table = keras.layers.Embedding(1_200_000, 6, initializer, name="table")
        table.build()
    return [whole(table.embeddings)[::997]]


def with_rows_that_do_not_divide():
    """JAX shards only equal parts. Such a table trains replicated, or moves into a longer one."""
    with laid_out("replicated"):
        trained = train("odd", new_model(ROWS + 1))
    with laid_out(LAYOUTS[-1]):
        saver, longer = talweg.checkpoints.ModelSaver("odd"), new_model(ROWS + 6)
        saver.warm_start(longer, saver.latest()[0])
    return [*trained, *state_of(longer)]


FEATURES = [with_best_and_phases, with_own_batches, with_rows_that_do_not_divide]
FEATURES += [with_keys, in_chunks] * (BACKEND == "jax")


def features():
    for feature in FEATURES:
        note(feature.__name__, feature())


def from_other_initial_weights():
    """DDP gives all the first worker's weights, and so the copies of those must follow."""
    for rule in (talweg.optimizers.LazyAdam, keras.optimizers.Adam):
        keras.utils.set_random_seed(RANK)
        model = keras.Sequential(
            [keras.Input((3,), dtype="int32"), talweg.layers.SparseEmbedding(ROWS, 2)]
        )
        model.add(keras.layers.Flatten())
        model.add(keras.layers.Dense(1))
        model.compile(talweg.optimizers.Lookahead(MovingAverage(rule()), 2), "mse")
        model.fit(*data(12, RANK), batch_size=4, verbose=0)
        note(rule.__name__, state_of(model))


def refusals():
    x, y = data(24, 0)

    def refused(error, match, model=None, x=x, folder="run", keeper=None, **options):
        model, options = model or new_model(), {"batch_size": BATCH, "verbose": 0} | options
        with pytest.raises(error, match=match):
            (keeper or KeepCheckpoints(folder, "loss")).fit(model, x, y, **options)
        assert int(whole(model.optimizer.iterations)) == 0

    with laid_out(LAYOUTS[-1]):
        refused(ValueError, "multiple of 2, .* batch_size=7", batch_size=7)
        refused(ValueError, "different arrays as `x`", x=x + RANK)
        if BACKEND == "torch":
            refused(
                NotImplementedError, "2 replicas", keyed.keyed_model("sgd"), keyed.drifting(24)[0]
            )
        else:
            refused(NotImplementedError, "background", keeper=KeepCheckpoints("b", background=True))
            stopping = keras.callbacks.EarlyStopping("loss", restore_best_weights=True)
            refused(NotImplementedError, "restore_best_weights", callbacks=[stopping])
            saving = keras.callbacks.ModelCheckpoint("model.keras")
            refused(NotImplementedError, "ModelCheckpoint", callbacks=[saving])
            keras.distribution.distribution().auto_shard_dataset = False
            with pytest.raises(NotImplementedError, match="The plain callback"):
                new_model().fit(x, y, callbacks=[KeepCheckpoints("plain")], verbose=0)
            with pytest.raises(NotImplementedError, match=r"'items' cannot train .* sharded"):
                keyed.keyed_model(talweg.optimizers.LazyAdam())
            other = keras.initializers.RandomNormal(seed=RANK)
            with pytest.raises(ValueError, match="different initial values"):
                keras.layers.Embedding(8, 2, talweg.initializers.InChunks(other)).build()
        train("first", epochs=1)
        refused(CheckpointError, "see different checkpoints", folder=["first", "empty"][RANK])
    distribution = keras.distribution
    if BACKEND == "torch":
        layouts = distribution.LayoutMap(distribution.DeviceMesh((1, 2), ["batch", "model"]))
        model = new_model()
        with distribution.ModelParallel(layout_map=layouts, batch_dim_name="batch").scope():
            refused(NotImplementedError, "`ModelParallel` on torch", model)
    else:
        refused(NotImplementedError, "set_distribution")


def failing_saves():
    """Each worker in turn finds the disk full, at each of its steps of a save."""
    from talweg.store.disk import Disk

    def full(*arguments):
        raise OSError("the disk is full")

    with laid_out(LAYOUTS[-1]):
        train_until_signal("run", 3)
        listed = sorted(os.listdir("run"))
        faults = [(0, "publish"), (0, "write"), *[(1, "publish")] * (BACKEND == "jax")]
        for rank, step in faults:
            with pytest.MonkeyPatch.context() as patch:
                if rank == RANK:
                    patch.setattr(Disk, step, full)
                with pytest.raises(OSError, match="the disk is full"):
                    train("run")
            talweg.checkpoints.teams.of_all().wait()
            assert sorted(os.listdir("run")) == listed
        note("after", train("run"))


def killed_in_a_save():
    from talweg.store.disk import Disk

    def kill():
        Disk.publish = lambda *_: os.kill(os.getpid(), signal.SIGKILL)

    with laid_out(LAYOUTS[-1]):
        victim = int(os.environ["VICTIM"])
        train("run", callbacks=[AtBatch(7, kill, victim)])


def in_a_bucket():
    import fsspec

    fsspec.config.conf["s3"] = json.loads(os.environ["BUCKET"])
    with laid_out(LAYOUTS[-1]):
        train_until_signal("s3://shared/run", 7)
        note("bucket", train("s3://shared/run"))


def reading_own_rows():
    from talweg.store.disk import Disk

    fetched, fetch = [], Disk.fetch
    with laid_out("sharded"):
        train_until_signal("run", 7)
        Disk.fetch = lambda self, name: fetched.append(name) or fetch(self, name)
        KeepCheckpoints("run", incremental=True).resume(new_model())
    parts = [name for name in fetched if ".part-" in name]
    assert any("delta" in name for name in parts)
    assert all(f".part-{RANK}-" in name for name in parts), parts
