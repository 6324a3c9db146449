"""Files for inference, and files of only what was trained."""

import shutil
import tracemalloc
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest
from keras import layers

import talweg
from support.arrays import assert_close, assert_identical, snapshot
from support.catalogue import in_full
from support.models import Fixed, data, fit, small_model
from support.processes import lean_environment, run_python
from talweg import TalwegWarning
from talweg.checkpoints import CheckpointError, ModelSaver, load_trained
from talweg.cli import main
from talweg.optimizers import SGD, SWA, LazyAdam, MovingAverage
from talweg.store.formats import pieces

RELEASED = Path(__file__).parents[1] / "data" / "released"
SERVING = """
import importlib.util, keras, numpy as np
assert importlib.util.find_spec("talweg") is None
loaded = keras.saving.load_model("model.keras")
assert not loaded.compiled
rebuilt = keras.models.clone_model(loaded)
rebuilt.load_weights("model.weights.h5")
np.save("outputs", [keras.ops.convert_to_numpy(m(np.load("ids.npy"))) for m in (loaded, rebuilt)])
"""


def datasets(path):
    found = {}
    with h5py.File(path) as file:
        file.visititems(found.__setitem__)
        own = {key: item for key, item in found.items() if isinstance(item, h5py.Dataset)}
        return {key: item[...] for key, item in own.items() if "talweg_state" not in key}


@pytest.mark.stack
@pytest.mark.full("jax", "tensorflow")
def test_a_process_without_talweg_predicts_with_the_averages(tmp_path):
    start = talweg.initializers.InChunks("uniform")
    inner = keras.Sequential([keras.Input((3, 4)), layers.Flatten(), head := layers.Dense(1)])
    table = talweg.layers.SparseEmbedding(5000, 4, start)
    model = keras.Sequential([keras.Input((3,), dtype="int32"), table, inner])
    head.enable_lora(1)
    inner.compile(SGD(), talweg.losses.IgnoreMissing("mae"))
    metric = talweg.metrics.IgnoreMissing("mae")
    model.compile(MovingAverage(LazyAdam(0.1), 0.5), "mse", metrics=[metric])
    keeper = talweg.callbacks.KeepCheckpoints(tmp_path, "loss", incremental=True)
    fit(model, epochs=2, callbacks=[talweg.callbacks.UseAverages(), keeper])
    latest = keeper.saver.latest()[0]
    assert latest.path.endswith(".delta.h5")
    keeper.saver.export(latest, tmp_path / "model.keras", with_optimizer=False)
    weights = str(tmp_path / "model.weights.h5")
    assert main(["checkpoints", str(tmp_path), "--export", weights, "--no-optimizer"]) == 0
    np.save(tmp_path / "ids", ids := data()[0])
    hidden = f"{lean_environment()['HIDDEN_MODULES']} talweg"
    run_python(SERVING, tmp_path, HIDDEN_MODULES=hidden)
    assert model.optimizer.swapped
    assert_close(np.load(tmp_path / "outputs.npy"), [model(ids)] * 2)
    assert (tmp_path / "model.keras").stat().st_size < 2 * 5000 * 4 * 4


class Several(keras.Model):
    """Its optimizers are filed under other names, and beside a layer. A weight is a count."""

    def __init__(self, optimizers=()):
        super().__init__()
        self.count = self.add_weight((), "ones", "int32", trainable=False)
        self.rate = self.add_weight((), "ones")
        self.first, self.parts = optimizers[:1], [layers.Dense(2), *optimizers[1:]]
        self.parts[0].build((None, 2))
        self.built = True


@pytest.mark.stack
@pytest.mark.parametrize("save_format", ["weights", in_full("keras")])
def test_the_file_has_what_keras_saves_of_a_model_without_optimizers(save_format, tmp_path):
    optimizers = [MovingAverage(SGD(0.1, 0.5)), keras.optimizers.Adam(), keras.optimizers.SGD()]
    model, bare = Several(optimizers), Several()
    model.get_config = dict
    model.compile(optimizers[0], "mse")
    for optimizer in optimizers:
        optimizer.build(model.trainable_variables)
    bare.set_weights(model.get_weights())
    bare.save_weights(tmp_path / "bare.weights.h5")
    saver = ModelSaver(tmp_path, save_format=save_format)
    with optimizers[0].averaged():
        saved = saver.save_latest(model, 1)
    saver.export(saved, tmp_path / "ours.weights.h5", with_optimizer=False)
    ours, theirs = (datasets(tmp_path / f"{name}.weights.h5") for name in ("ours", "bare"))
    np.testing.assert_equal(ours, theirs)


@pytest.mark.once
@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_checkpoints_of_earlier_releases(release, tmp_path, capsys):
    folder = str(shutil.copytree(RELEASED / release / "missing_labels", tmp_path / "run"))
    command, path = ["checkpoints", folder, "--export"], tmp_path / "a.keras"
    assert main([*command, str(path), "--no-optimizer"]) == 0
    with zipfile.ZipFile(path) as archive:
        assert b"talweg" not in archive.read("config.json")
        keys = datasets(archive.extract("model.weights.h5", tmp_path))
    assert {key.split("/")[0] for key in keys} == {"layers"}
    expected = small_model("sgd", layers.Embedding)
    theirs = RELEASED / release / "missing_labels.weights.h5"
    expected.load_weights(theirs, objects_to_skip=[expected.optimizer])
    assert_identical(keras.saving.load_model(path).weights, expected.weights)
    assert main([*command, str(tmp_path / "a.trained.h5"), "--trained-only"]) == 2
    assert "did not record what was trained" in capsys.readouterr().err


@pytest.mark.once
def test_it_says_what_still_needs_talweg(tmp_path, capsys):
    stack = [talweg.layers.ReduceNanMean(1), layers.Lambda(talweg.nan.reduce_nansum)]
    model = keras.Sequential([keras.Input((3, 2)), layers.Dense(2), *stack])
    model.compile(SGD(), "mse")
    saver, path = ModelSaver(tmp_path), str(tmp_path / "a.keras")
    message = "holds talweg's ReduceNanMean, reduce_nansum, so it loads only after"
    with pytest.warns(TalwegWarning, match=message):
        saver.export(saver.save_latest(model, 1), path, with_optimizer=False)
    assert main(["checkpoints", str(tmp_path), "--export", path, "--no-optimizer"]) == 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "option"),
    [("a.weights.h5", {"with_optimizer": False}), ("a.trained.h5", {"trained_only": True})],
)
def test_it_says_when_it_leaves_the_averages_out(name, option, tmp_path):
    model = keras.Sequential([keras.Input((1,)), layers.Dense(1, None, False, "zeros")])
    model.compile(talweg.optimizers.Monitored(averaging := SWA(SGD(1.0), 0, 1)), "mse")
    for _ in range(3):  # the weight is 1, 2 and 3
        model.optimizer.apply([keras.ops.array([[-1.0]])], model.trainable_variables)
    saver = ModelSaver(tmp_path)
    with pytest.warns(TalwegWarning, match="has the live weights, and not their averages"):
        saver.export(saver.save_latest(model, 1), tmp_path / name, **option)
    assert [x.item() for x in datasets(tmp_path / name).values()] == [3]
    with averaging.averaged():
        saver.export(saver.save_latest(model, 2), tmp_path / name, **option)
    assert [x.item() for x in datasets(tmp_path / name).values()] == [2]


def base_model(adapted="first", rank=2, alpha=None, mode=None, rows=40, width=4):
    """Always the same frozen weights."""
    stack = [
        layers.Embedding(rows, width, Fixed(), name="table", trainable=adapted == "table"),
        layers.BatchNormalization(name="frozen_norm", trainable=False),
        layers.Flatten(),
        layers.Dense(12, kernel_initializer=Fixed(), name="first"),
        layers.BatchNormalization(momentum=0.5, center=False, scale=False, name="norm"),
        layers.Dense(1, kernel_initializer=Fixed(), name="head"),
    ]
    model = keras.Sequential([keras.Input((3,), dtype="int32"), *stack], name="base")
    if mode:
        model.get_layer(adapted).quantize(mode)
    if adapted:
        model.get_layer(adapted).enable_lora(rank, alpha)
    return model


def exported(model, folder):
    saver = ModelSaver(folder, incremental=True)
    saver.export(saver.save_latest(model, 9), path := folder / "a.trained.h5", trained_only=True)
    return path


@pytest.mark.stack
@pytest.mark.parametrize("mode", [None, in_full("int8")])
def test_what_was_trained_goes_onto_a_fresh_base(mode, tmp_path):
    model, fresh = base_model(mode=mode), base_model(mode=mode)
    model.compile(SGD(0.1, 0.5), "mse")
    before = snapshot(model.weights)
    ModelSaver(tmp_path, incremental=True).save_latest(model, 0)
    changed = [new for old, new in zip(before, fit(model), strict=True) if (old != new).any()]
    model.get_layer("head").trainable = False  # after it was trained
    stored = datasets(path := exported(model, tmp_path))
    assert sorted(x.shape for x in stored.values()) == sorted(x.shape for x in changed)
    load_trained(fresh, path)
    assert_identical(fresh.weights, model.weights)


def other_table():
    model = base_model()
    model.weights[0].assign(model.weights[0] + 1)
    return model


@pytest.mark.once
def test_another_model_is_refused_by_name_and_left_as_it_was(tmp_path):
    path = exported(tuned := base_model(), tmp_path)
    longer = keras.Sequential([keras.Input((3,)), *base_model().layers, layers.Dense(5, name="x")])
    shorter = keras.Sequential([keras.Input((3,)), *base_model().layers[:-1]])
    for model, message in [
        (base_model(None), r"'first/lora_kernel_a' of shape \(12, 2\) where .*norm/moving_mean'"),
        (base_model(rank=3), r"\(12, 2\) where the model has .*lora_kernel_a' of shape \(12, 3\)"),
        (base_model(alpha=8), "is 1.0 for its 'first/lora_kernel_a', and 4.0"),
        (base_model(rows=41), r"a frozen weight of shape \(40, 4\) .*table/embeddings'"),
        (longer, "no more weights where the model has .*x/kernel'"),
        (shorter, "'head/kernel' .* where the model has no more"),
        (other_table(), "leaves out 'base/table/embeddings', which had other values"),
    ]:
        before = snapshot(model.weights)
        with pytest.raises(ValueError, match=message):
            load_trained(model, path)
        assert_identical(model.weights, before)
    load_trained(model, path, check_base=False)
    assert_identical(model.weights, [before[0], *tuned.weights[1:]])


@pytest.mark.once
def test_bad_files_and_arguments(tmp_path, capsys):
    saver, path = ModelSaver(tmp_path), exported(model := base_model(), tmp_path)
    saved = saver.latest()[0]
    with pytest.raises(ValueError, match=r"must end in `\.trained\.h5`.*a\.keras"):
        saver.export(saved, tmp_path / "a.keras", trained_only=True)
    with pytest.raises(ValueError, match="with_optimizer=True"):
        saver.export(saved, path, with_optimizer=True, trained_only=True)
    with pytest.raises(ValueError, match="with_optimizer='no'"):
        saver.export(saved, tmp_path / "a.keras", "no")
    assert main(["checkpoints", str(tmp_path), "--no-optimizer"]) == 2
    assert "`--no-optimizer` says what to `--export`" in capsys.readouterr().err
    for other in (saved.path, shutil.copy(saved.path, tmp_path / "b.trained.h5")):
        with pytest.raises(ValueError, match=r"must be a `\.trained\.h5` file from"):
            load_trained(model, other)
    kernel = model.get_layer("head").kernel.numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(kernel, kernel[::-1]))
    for damaged, cause in ((path, "checksum"), (tmp_path / "c.trained.h5", "No such file")):
        with pytest.raises(CheckpointError, match=cause):
            load_trained(model, damaged)
    model.trainable = False
    with pytest.raises(ValueError, match="nothing was trained"):
        exported(model, tmp_path)


@pytest.mark.once
def test_a_table_with_lora_is_exported_in_pieces(tmp_path, monkeypatch):
    model = base_model("table", alpha=6, rows=50_000, width=64)
    saver, layer = ModelSaver(tmp_path, incremental=True), model.get_layer("table")
    for step in (1, 2):
        layer.lora_embeddings_b.assign(np.arange(128).reshape(2, 64) * step / 256)
        saved = saver.save_latest(model, step)
    assert saved.path.endswith(".delta.h5")
    monkeypatch.setattr(pieces, "PIECE_SIZE", 100_000)
    tracemalloc.start()
    saver.export(saved, tmp_path / "a.weights.h5", with_optimizer=False)
    saver.export(saved, tmp_path / "a.trained.h5", trained_only=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    table, first, second = layer.get_weights()
    assert peak < table.nbytes * 0.6
    merged = datasets(tmp_path / "a.weights.h5")["layers/embedding/vars/0"]
    assert_close([merged], [table + 3 * first @ second])


@pytest.mark.stack
def test_keras_keeps_frozen_weights_apart_from_state():
    layer = layers.BatchNormalization(trainable=False)
    layer.build((None, 1))
    assert [v.name for v in layer._trainable_variables] == ["gamma", "beta"]
    assert [v.name for v in layer._non_trainable_variables] == ["moving_mean", "moving_variance"]
