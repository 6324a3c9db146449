"""A resume restores all that the model and its optimizers hold, and knows whose it is."""

import json
import zipfile
from pathlib import Path

import h5py
import keras
import numpy as np
import pytest

from support.arrays import BACKEND, assert_close, assert_identical, snapshot
from support.catalogue import in_full, wrap
from support.models import Fixed, data, fit, small_model
from talweg import TalwegWarning
from talweg.checkpoints import ModelSaver
from talweg.optimizers import SGD, Adam, LazyAdam, MovingAverage, Partition
from talweg.store.index import INDEX_NAME


def lora_model(optimizer, rows=40):
    keras.utils.set_random_seed(0)
    model = small_model("sgd", keras.layers.Embedding, rows)
    for name in ("table", "head"):
        model.get_layer(name).enable_lora(2)
    model.compile(optimizer, "mse")
    return model


@pytest.mark.stack
@pytest.mark.parametrize("incremental", [in_full(False), True])
def test_lora_goes_on_as_an_unbroken_run_and_its_file_is_keras_s(incremental, tmp_path):
    saver = ModelSaver(tmp_path, incremental=incremental)
    unbroken, resumed = (lora_model(wrap("MovingAverage", SGD(0.1, 0.5)), 5000) for _ in "ab")
    for step in (1, 2):
        fit(unbroken)
        saved = saver.save_latest(unbroken, step)
    saver.export(saved, tmp_path / "plain.keras")
    served = keras.saving.load_model(tmp_path / "plain.keras", compile=False)
    assert_close([served(data()[0])], [unbroken(data()[0])])
    assert saver.resume(resumed) == 2
    assert_identical(fit(resumed), fit(unbroken))
    assert_identical(resumed.optimizer.variables, unbroken.optimizer.variables)
    if incremental:  # the table is frozen, although Keras's file has it change
        with h5py.File(saved.path) as delta:
            assert not [key for key in ("rows", "whole") if f"{key}/layers/embedding" in delta]


def test_the_mean_of_lora_checkpoints_is_that_of_their_products_and_trains_on(tmp_path):
    saver, model, kernels = ModelSaver(tmp_path), lora_model(SGD(0.1)), []
    for step in (1, 2):
        fit(model)
        saver.save_keep(model, step)
        kernels += snapshot([model.get_layer("head").kernel])
    saver.average(model, saver.kept())
    assert_close([model.get_layer("head").kernel], [np.mean(kernels, 0)])
    fit(model)
    assert np.any(model.get_layer("head").lora_kernel_b.numpy())


class Forgetful(keras.layers.Dense):
    """Files its kernel as a copy, and its bias not at all."""

    def save_own_variables(self, store):
        store["kernel"] = self.kernel.numpy()

    def load_own_variables(self, store):
        self.kernel.assign(store["kernel"])


class TwoPlayers(keras.Model):
    def __init__(self, nested):
        super().__init__()
        self.first, self.second = Forgetful(2), keras.layers.Dense(2)
        self(np.ones((1, 2)))
        self.compile(Adam(0.1))
        rival = keras.optimizers.RMSprop(0.1, momentum=0.5)
        self.rivals = {"of": [[rival]]} if nested else rival
        self.play = lambda: [
            optimizer.apply([keras.ops.cos(w) for w in layer.weights], layer.weights)
            for optimizer, layer in ((self.optimizer, self.first), (rival, self.second))
        ]

    def call(self, x):
        return self.second(self.first(x))

    def get_config(self):
        return {}


@pytest.mark.stack
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("save_format", ["keras", "weights"])
def test_every_optimizer_and_every_variable_that_keras_leaves_out(save_format, nested, tmp_path):
    saver, unbroken, resumed = (
        ModelSaver(tmp_path, 1, 1, save_format),
        *map(TwoPlayers, [nested] * 2),
    )
    unbroken.play()
    saver.save_latest(unbroken, 1)
    saver.resume(resumed)
    for model in (unbroken, resumed):
        model.play()
    assert_identical(resumed.weights, unbroken.weights)
    resumed.rivals = None
    with pytest.raises(ValueError, match=r"an optimizer at 'rivals.*the model has none"):
        saver.resume(resumed)


def twins(optimizer, frozen=None):
    layers = [keras.layers.Dense(2, kernel_initializer=Fixed(), name=name) for name in "ab"]
    model = keras.Sequential([keras.Input((2,)), *layers], name="twins")
    if frozen is not None:
        layers[frozen].trainable = False
    model.compile(optimizer, "mse")
    return model


@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("cls", [Adam, keras.optimizers.Adam])
def test_another_trainable_set_is_refused(cls, is_built, tmp_path):
    saver, model, other = ModelSaver(tmp_path), twins(cls(), 0), twins(cls(), 1)
    model.set_weights([weight + 1 for weight in model.get_weights()])
    saved = saver.save_latest(model, 1)
    if is_built:
        other.optimizer.build(other.trainable_variables)
    with pytest.raises(ValueError, match=r"trainable weights has changed.*with_optimizer=False"):
        saver.resume(other)
    saver.restore(other, saved, with_optimizer=False)
    assert_identical(other.weights, model.weights)


def test_state_that_a_partition_gives_to_another_layer_is_refused(tmp_path):
    saver = ModelSaver(tmp_path)
    saver.save_latest(twins(Partition({"a/": Adam()}, SGD())), 1)
    with pytest.raises(ValueError, match=r"has state of '.*a/kernel' in the place of .*b_kernel"):
        saver.resume(twins(Partition({"b/": Adam()}, SGD())))


@pytest.mark.parametrize("how", ["frozen from the start", "not yet frozen", "load_model"])
def test_a_layer_that_was_frozen_since_the_build(how, tmp_path):
    saver, model = ModelSaver(tmp_path), twins(Adam(0.1))
    model.optimizer.apply([keras.ops.cos(w) for w in model.weights], model.weights)
    model.layers[0].trainable = False
    saved = saver.save_latest(model, 1)
    if how == "load_model":
        other = keras.saving.load_model(saved.path)
    else:
        other = twins(Adam(), 0 if how == "frozen from the start" else None)
    saver.resume(other)
    assert_identical(other.optimizer.variables[-4:], model.optimizer.variables[-4:])


@pytest.mark.stack
@pytest.mark.parametrize("suffix", [".keras", ".weights.h5"])
def test_a_file_has_all_that_keras_s_own_has(suffix, tmp_path):
    shared = keras.layers.Dense(3, dtype="bfloat16")
    inner = keras.Sequential([keras.Input((3,)), shared, keras.layers.BatchNormalization()])
    inputs = keras.Input((3,))
    outputs = inner(shared(inputs))
    for dtype in ("bfloat16", "float32"):  # arrays this large are streamed into an archive
        outputs = keras.layers.Dense(3)(keras.layers.Dense(50_000, dtype=dtype)(outputs))
    if BACKEND == "tensorflow":  # a vocabulary that was learnt is an asset
        lookup = keras.layers.IntegerLookup()
        lookup.adapt([5, 7])
        outputs = [outputs, lookup(keras.ops.cast(inputs, "int64"))]
    model = keras.Model(inputs, outputs)
    model.compile("adam", "mse")
    saver = ModelSaver(tmp_path, save_format="keras" if suffix == ".keras" else "weights")
    ours, theirs = saver.save_latest(model, 1).path, str(tmp_path / f"theirs{suffix}")
    (model.save if suffix == ".keras" else model.save_weights)(theirs)

    def entries(path):
        found = {}
        if suffix == ".keras":
            with zipfile.ZipFile(path) as archive:
                found = {n: archive.read(n) for n in archive.namelist() if n.startswith("assets")}
                found["config"] = json.loads(archive.read("config.json"))
                path = archive.extract("model.weights.h5", tmp_path)

        def note(key, item):
            if not key.startswith("talweg_state"):
                is_array = isinstance(item, h5py.Dataset)
                found[key] = dict(item.attrs), is_array and (item.dtype, item[...].tobytes())

        with h5py.File(path) as file:
            file.visititems(note)
        return found

    assert entries(ours) == entries(theirs)


def flip_a_bit(path, value):
    content = bytearray(Path(path).read_bytes())
    content[content.index(np.float32([value] * 4).tobytes())] ^= 1
    Path(path).write_bytes(content)


DISAGREEMENTS = {
    "index lost, file cut": lambda index, old, path: (
        index.unlink(),
        Path(path).write_bytes(b"PK"),
    ),
    "index lost, bit flipped": lambda index, old, path: (index.unlink(), flip_a_bit(path, 3)),
    "index old, file cut": lambda index, old, path: (
        index.write_bytes(old),
        Path(path).write_text(""),
    ),
    "file gone": lambda index, old, path: Path(path).unlink(),
}


@pytest.mark.once
@pytest.mark.parametrize(
    "options", [{}, {"save_format": "weights"}, {"incremental": True}], ids=str
)
@pytest.mark.parametrize("kind", DISAGREEMENTS)
def test_resume_finds_the_newest_sound_checkpoint(kind, options, tmp_path):
    model, index, indexes = small_model("sgd", rows=5000), tmp_path / INDEX_NAME, []
    saver, table = ModelSaver(tmp_path, keep_latest=3, **options), model.get_weights()[0]
    for step in (1, 2, 3):
        table[step] = step
        model.weights[0].assign(table)
        newest = saver.save_latest(model, step)
        indexes.append(index.read_bytes())
    DISAGREEMENTS[kind](index, indexes[0], newest.path)
    with pytest.warns(TalwegWarning):
        assert ModelSaver(tmp_path).resume(model) == 2
    assert model.get_weights()[0][1:4, 0].round().tolist() == [1, 2, 0]


@pytest.mark.once
def test_checkpoints_that_a_release_put_in_a_folder_named_tilde_are_not_overlooked(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    ModelSaver(tmp_path / "~" / "run").save_latest(small_model("sgd"), 1)
    with pytest.warns(TalwegWarning, match=r"not the local folder.*pass dir='.*/~/run'"):
        assert ModelSaver("~/run").dir == str(tmp_path / "home" / "run")


@pytest.mark.backend("torch")
@pytest.mark.full
def test_sharded_weights_are_refused_by_every_worker(tmp_path):
    import torch.distributed as distributed
    from torch.distributed import tensor

    distributed.init_process_group("gloo", f"file://{tmp_path}/group", world_size=1, rank=0)
    try:
        model = small_model(MovingAverage(LazyAdam()))
        model.optimizer.build(model.trainable_variables)
        mesh, before = tensor.init_device_mesh("cpu", (1,)), model.get_weights()
        table = model.weights[0]
        table._value = tensor.distribute_tensor(table.value.detach(), mesh, [tensor.Shard(0)])
        with pytest.raises(NotImplementedError, match="'table/embeddings' is sharded"):
            ModelSaver(tmp_path).save_latest(model, 1)
        model.save(tmp_path / "plain.keras")
        assert_close(keras.saving.load_model(tmp_path / "plain.keras").get_weights(), before)
    finally:
        distributed.destroy_process_group()


def quantized_model():
    model = small_model("sgd", keras.layers.Embedding)
    model.quantize("int8")
    model.get_layer("head").enable_lora(2)
    model.compile("adam", "mse")
    return model


def torch_module_model():
    import torch

    module = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1))
    layers = [keras.layers.Rescaling(0.125), keras.layers.TorchModuleWrapper(module)]
    model = keras.Sequential([keras.Input((3,)), *layers])
    model.compile("adam", "mse")
    return model


def multi_optimizer_model():
    parts = keras.optimizers.OptimizerMap(keras.optimizers.Adam(), {".*table.*": LazyAdam()})
    return small_model(keras.optimizers.MultiOptimizer(parts))


@pytest.mark.in_turn
@pytest.mark.full
@pytest.mark.parametrize(
    "make",
    [
        quantized_model,
        multi_optimizer_model,
        lambda: small_model(keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam())),
        pytest.param(torch_module_model, marks=pytest.mark.backend("torch")),
    ],
)
@pytest.mark.filterwarnings("ignore:`model.quantize..`. 1 layer")
def test_layers_and_optimizers_that_file_their_state_in_ways_of_their_own(make, tmp_path):
    saver, unbroken, resumed = ModelSaver(tmp_path, incremental=True), make(), make()
    for step in (1, 2):
        fit(unbroken, size=8)
        saver.save_latest(unbroken, step)
    saver.resume(resumed)
    assert_identical(fit(resumed, size=8), fit(unbroken, size=8))
