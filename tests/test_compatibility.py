"""What a release offered stays, and what it stored still loads.

`python tests/test_compatibility.py` adds new names to the snapshot, and writes missing fixtures.
That needs JAX.
"""

import contextlib
import importlib
import inspect
import json
import shutil
import tempfile
import zipfile
from pathlib import Path

import talweg  # isort: skip  (before Keras, so that it can choose an installed back end)
import keras
import numpy as np
import pytest

from support.arrays import assert_close, snapshot
from support.catalogue import NESTED, PRESETS, RULES, wrap
from support.models import ROWS, Fixed, batch_norm_model, data, fit, small_model
from support.shared_runs import laid_out
from support.streams import gradients, initial_variables
from support.workers import run_workers
from talweg._core import keras_versions
from talweg.cli import main
from talweg.config.catalogue import families

RELEASED = Path(__file__).parent / "data" / "released"
SIGNATURES = RELEASED / "signatures.json"
MODULES = """addons.callbacks addons.optimizers callbacks checkpoints config engine groups
    initializers layers losses metrics nan optimizers schedules transforms"""


def parameters_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [
        str(p.replace(annotation=p.empty)) + " by name" * (p.kind is p.KEYWORD_ONLY)
        for p in parameters
    ]


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("talweg")


def public_signatures():
    found = {}
    for module in (talweg, *(importlib.import_module(f"talweg.{m}") for m in MODULES.split())):
        for name in module.__all__:
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_function = is_ours(thing) and inspect.isfunction(thing)
            found[path] = parameters_of(thing) if is_function else []
            for member, value in (
                vars(thing).items() if is_ours(thing) and inspect.isclass(thing) else ()
            ):
                if member == "__init__" or (inspect.isfunction(value) and member[0] != "_"):
                    found[f"{path}.{member}"] = parameters_of(value)
    found["talweg.engine.Options"] = sorted(
        f"{name}=... by name" for name in talweg.engine.Options.__annotations__
    )
    return found


def is_compatible(old, new):
    """Positions, names and defaults stay; what is added has a default, and any may gain one."""
    new = [name if (name := p.partition("=")[0]) in old else p for p in new]
    old_fixed, new_fixed = (
        [p for p in ps if p[0] != "*" and "by name" not in p] for ps in (old, new)
    )
    keywords = {p.removesuffix(" by name") for p in new}
    return (
        new_fixed[: len(old_fixed)] == old_fixed
        and all(p.removesuffix(" by name") in keywords or p[:2] == "**" == new[-1][:2] for p in old)
        and all("=" in p or p[0] == "*" for p in new if p not in old)
    )


def test_the_comparison_itself():
    old = ["a", "b=1", "c=2 by name"]
    assert is_compatible(old, ["a", "b=1", "d=0", "c=2 by name", "**more"])
    assert is_compatible(old, ["a=None", *old[1:]])
    for new in (
        ["a", "b", old[2]],
        ["a", "b=2", old[2]],
        ["a", "d=0", *old[1:]],
        old[:2],
        [*old, "d by name"],
    ):
        assert not is_compatible(old, new)


def test_released_signatures_still_hold():
    released, current = json.loads(SIGNATURES.read_text()), public_signatures()
    for path in released.keys() - current.keys():  # a method may have moved to a base class
        module, cls, member = path.rsplit(".", 2)
        current[path] = parameters_of(
            getattr(getattr(importlib.import_module(module), cls), member)
        )
    assert not [path for path, old in released.items() if not is_compatible(old, current[path])]
    assert released.keys() == current.keys(), "Run this file to add the new names."


def nested_model():
    schedule = talweg.schedules.LinearWarmup(talweg.schedules.PowerDecay(0.1), 2)
    inner = talweg.optimizers.LazyAdam(schedule, gradient_accumulation_steps=2)
    return batch_norm_model(wrap(NESTED, inner))


def missing_labels_model():
    model = small_model("sgd")
    optimizer = talweg.addons.optimizers.AdamW(0.01, 0.05, lazy=True, state_dtype="bfloat16")
    model.compile(
        wrap("SWA", optimizer),
        talweg.losses.IgnoreMissing("mse"),
        metrics=[talweg.metrics.IgnoreMissing("mae")],
    )
    return model


def grouped_model():
    model = batch_norm_model("sgd")
    table = talweg.optimizers.Ftrl(0.5, lazy=True)
    groups = [talweg.groups.no_decay(model), talweg.groups.Group(model.layers[-1], 2.0)]
    rest = talweg.optimizers.AdamW(talweg.schedules.WarmupCosine(0.1, 10, 0.2), groups=groups)
    partition = talweg.optimizers.Partition([(model.layers[0], table)], rest, global_clipnorm=1.0)
    model.compile(talweg.optimizers.Monitored(partition), "mse")
    return model


def muon_model():
    layers = [keras.layers.EinsumDense("ab,cbd->acd", (2, 2), kernel_initializer=Fixed())]
    layers += [keras.layers.Flatten(), keras.layers.Dense(1, kernel_initializer=Fixed())]
    model = keras.Sequential([keras.Input((3,)), keras.layers.Rescaling(1 / 32), *layers])
    model.compile(talweg.optimizers.Muon.for_model(model, learning_rate=0.01), "mse")
    return model


def caught_up_model():
    inner = talweg.optimizers.AdamW(0.05, weight_decay=0.1, lazy=True, catch_up=True)
    return small_model(talweg.optimizers.MovingAverage(inner, 0.5))


def keyed_model():
    def layer(rows, width, **arguments):
        return talweg.layers.KeyedEmbedding(rows, width, 2, plain_ids=True, **arguments)

    return small_model(talweg.optimizers.LazyAdam(0.05), layer, rows=32)


MODELS = {"nested": nested_model, "missing_labels": missing_labels_model}
MODELS |= {"grouped": grouped_model, "muon": muon_model}
MODELS |= {"caught_up": caught_up_model, "keyed": keyed_model}


def resumable_run(folder, stop_after=None):
    """Its checkpoints are deltas, and hold a place in an epoch and a schedule's learnt length."""
    schedule = talweg.schedules.WarmupLinear(0.1, warmup=0.25)
    model = small_model(talweg.optimizers.SGD(schedule, 0.5, lazy=True), rows=5000)
    keeper = talweg.callbacks.KeepCheckpoints(
        folder, "loss", keep_best=0, save_freq=1, incremental=True
    )

    def crash(batch, logs):
        if batch == stop_after:
            raise InterruptedError

    callbacks = [
        talweg.callbacks.RunLength(),
        keras.callbacks.LambdaCallback(on_train_batch_begin=crash),
    ]
    keeper.fit(model, *data(), batch_size=4, epochs=1, verbose=0, callbacks=callbacks)
    return [weight[:ROWS].tolist() for weight in snapshot(model.weights)]


def begin_sharded_run():
    with laid_out("sharded"), contextlib.suppress(InterruptedError):
        resumable_run(".", stop_after=3)


def trained_on(model):
    return fit(model, size=20, seed=2)


def stepped(optimizer, variables, steps):
    for step in list(gradients("dense", steps=5))[steps]:
        optimizer.apply(step, variables)
    return [x.tolist() for x in snapshot(variables)]


def class_named(name):
    """The package and class that a config's `type` builds."""
    block = {"optimizer": {"type": name}, "learning_rate": {"type": "constant"}}
    cls = type(talweg.config.load(block).build_optimizer())
    return f"{cls.__module__.partition('.')[0]}.{cls.__name__}"


def write_fixtures(folder):
    folder.mkdir()
    expected, rules = {}, {}
    for name, new_model in MODELS.items():
        model = new_model()
        keeper = talweg.callbacks.KeepCheckpoints(folder / name, "loss", keep_best=1)
        fit(model, size=20, callbacks=[keeper])  # ends between two micro-batches
        (folder / name / ".talweg-lock").unlink(missing_ok=True)
        model.save_weights(folder / f"{name}.weights.h5")
        expected[name] = [weight.tolist() for weight in trained_on(model)]
    exporting = ["--export", str(folder / "nested.trained.h5"), "--trained-only"]
    main(["checkpoints", str(folder / "nested"), *exporting])
    with tempfile.TemporaryDirectory() as elsewhere:
        expected["run"] = resumable_run(elsewhere)
    with contextlib.suppress(InterruptedError):
        resumable_run(folder / "run", stop_after=3)
    this_file = importlib.import_module(Path(__file__).stem)
    run_workers(this_file.begin_sharded_run, 2, folder / "sharded_run")
    expected["sharded_run"] = expected["run"]
    for name in ("nested", "run", "sharded_run"):
        (folder / name / ".talweg-lock").unlink(missing_ok=True)
    for name, make in (RULES | PRESETS).items():
        optimizer, variables = make(lazy=True), initial_variables()
        rules[name] = {
            "weights": stepped(optimizer, variables, slice(3)),
            "config": keras.optimizers.serialize(optimizer),
            "state": [x.tolist() for x in snapshot(optimizer.variables)],
            "later": stepped(optimizer, variables, slice(3, 5)),
        }
    types = sorted(families()["optimizer"].kinds.keys() - {"multi_optimizer", "partition"})
    block = {"optimizer": {"type": "adamw"}, "learning_rate": {"type": "constant"}, "swa": {}}
    for name, content in [
        ("expected", expected),
        ("rules", rules),
        ("optimizer_types", {name: class_named(name) for name in types}),
        ("config", talweg.config.load(block).to_dict()),
    ]:
        (folder / f"{name}.json").write_text(json.dumps(content) + "\n")


def loaded_whole(path, new_model):
    if keras_versions.VERSION >= (3, 15):
        return keras.saving.load_model(path)
    # Keras's own layers refuse the arguments that later versions store. All else is read.
    model = new_model()
    with zipfile.ZipFile(path) as archive:
        model.compile_from_config(json.loads(archive.read("config.json"))["compile_config"])
    model.load_weights(path)
    return model


each_release = pytest.mark.parametrize(
    "release", sorted(filter(Path.is_dir, RELEASED.glob("*"))), ids=lambda p: p.name
)


def each_stored(*names):
    """A release has fixtures only of the features that it had."""
    folders = sorted(path for name in names for path in RELEASED.glob(f"*/{name}"))
    pairs = [pytest.param(f.parent, f.name, id=f"{f.parent.name}-{f.name}") for f in folders]
    return pytest.mark.parametrize(("release", "name"), pairs)


@pytest.mark.stack
@each_stored("run", "sharded_run")
def test_a_stored_run_goes_on_within_its_epoch(release, name, tmp_path):
    expected = json.loads((release / "expected.json").read_text())[name]
    folder = shutil.copytree(release / name, tmp_path / "copy")
    assert [each.step for each in talweg.checkpoints.ModelSaver(folder).latest()] == [3]
    assert_close(resumable_run(folder), expected, atol=1e-5)


@pytest.mark.stack
@each_stored(*MODELS)
@pytest.mark.full("tensorflow")
def test_stored_models_load_and_train_on(release, name, tmp_path):
    release = shutil.copytree(release, tmp_path / "copy")
    expected = json.loads((release / "expected.json").read_text())[name]
    assert main(["checkpoints", str(release / name), "--verify"]) == 0
    keeper = talweg.callbacks.KeepCheckpoints(release / name, "loss")
    resumed, filled = MODELS[name](), MODELS[name]()
    assert keeper.resume(resumed) == 1
    filled.load_weights(release / f"{name}.weights.h5")
    loaded = loaded_whole(keeper.saver.best()[0].path, MODELS[name])
    loaded.jit_compile = filled.jit_compile  # the file has JAX's True, which costs torch a minute
    for model in (resumed, filled):
        assert_close(model.weights, loaded.weights, atol=0, rtol=0)
    for model in (filled, loaded):
        assert_close(trained_on(model), expected, atol=1e-4)
    assert_close(resumed.optimizer.variables[:1], [5])


@each_release
def test_a_released_folder_goes_on_incrementally_and_starts_a_model_warm(release, tmp_path):
    name = next(iter(MODELS))
    saver = talweg.checkpoints.ModelSaver(
        shutil.copytree(release / name, tmp_path / "copy"), incremental=True
    )
    resumed, warm, restored = (MODELS[name]() for _ in range(3))
    [old] = saver.latest()
    saver.resume(resumed)
    assert not saver.warm_start(warm, old).left
    saver.restore(restored, saver.save_latest(resumed, 2))
    for model in (warm, restored):
        assert_close(*(m.weights + m.optimizer.variables for m in (model, resumed)), atol=0, rtol=0)
    assert saver.restore(restored, old) == 1


@pytest.mark.stack
@each_release
@pytest.mark.full("tensorflow")
def test_stored_rules_and_configs_load(release):
    for case in json.loads((release / "rules.json").read_text()).values():
        optimizer, variables = keras.optimizers.deserialize(case["config"]), initial_variables()
        optimizer.build(variables)
        optimizer.set_weights([np.array(x) for x in case["state"]])
        for variable, value in zip(variables, case["weights"], strict=True):
            variable.assign(value)
        assert_close(stepped(optimizer, variables, slice(3, 5)), case["later"], atol=1e-5)
    stored = json.loads((release / "config.json").read_text())
    loaded = talweg.config.load(release / "config.json").to_dict()
    assert loaded["optimizer"]["adamw"].items() >= stored["optimizer"]["adamw"].items()
    assert loaded["swa"].items() >= stored["swa"].items()


@each_stored("nested.trained.h5")
def test_a_stored_file_of_what_was_trained_loads(release, name):
    model, whole = nested_model(), nested_model()
    talweg.checkpoints.load_trained(model, release / name)
    whole.load_weights(next(release.glob("nested/*.keras")))
    assert_close(model.weights, whole.weights, atol=0, rtol=0)


def addons_multi_model():
    model = small_model("sgd")
    lazy = talweg.optimizers.LazyAdam(talweg.schedules.PowerDecay(0.1))
    parts = [
        (wrap("MovingAverage", lazy), model.get_layer("table")),
        (keras.optimizers.SGD(0.0625, 0.5), model.get_layer("head")),
    ]
    model.compile(talweg.addons.optimizers.MultiOptimizer(parts), "mse")
    return model


def test_a_model_stored_with_addons_multi_optimizer():
    """It was written after five steps."""
    folder = RELEASED / "0.1.0" / "addons_multi"
    loaded, filled = keras.saving.load_model(folder / "model.keras"), addons_multi_model()
    filled.load_weights(folder / "model.keras")
    for model in (loaded, filled):
        model.jit_compile = filled.jit_compile
        later = trained_on(model) + model.optimizer.optimizer_specs[0]["optimizer"].averages()
        assert_close(later, json.loads((folder / "later.json").read_text()), atol=1e-5)


@pytest.mark.once
@each_release
def test_a_config_s_type_keeps_its_class_when_talweg_gains_a_namesake(
    release, monkeypatch, request
):
    for name in ("Lion", "Ftrl"):
        monkeypatch.setattr(
            talweg.optimizers, name, type(name, (talweg.optimizers.SGD,), {}), False
        )
    monkeypatch.setattr(talweg.optimizers, "__all__", [*talweg.optimizers.__all__, "Lion", "Ftrl"])
    families.cache_clear()
    request.addfinalizer(families.cache_clear)
    for name, expected in json.loads((release / "optimizer_types.json").read_text()).items():
        if name not in ("talweg_lion", "talweg_ftrl"):  # these are the stand-ins now
            assert class_named(name) == expected, name
    assert class_named("talweg_lion").partition(".")[0] != "keras"


@pytest.mark.stack
@pytest.mark.backend("tensorflow")
def test_a_tensorflow_checkpoint_with_integers_for_each_row(tmp_path):
    """It was written after five steps, with bfloat16 bits, row clocks and a log of rows."""
    import tensorflow as tf

    def restored(path):
        inner = talweg.optimizers.LazyAdam(
            0.0625, state_dtype="bfloat16", gradient_accumulation_steps=2
        )
        optimizer, weights = wrap("MovingAverage", inner), initial_variables()
        optimizer.build(weights)
        checkpoint = tf.train.Checkpoint(weights=weights, optimizer=optimizer)
        checkpoint.read(str(path)).assert_consumed()
        return optimizer, weights, checkpoint

    folder = RELEASED / "0.1.0" / "tf_checkpoint"
    rewritten = restored(folder / "state")[2].write(tmp_path / "state")
    optimizer, weights, _ = restored(rewritten)
    for step in list(gradients(steps=8))[5:]:
        optimizer.apply(step, weights)
    assert_close(weights + optimizer.averages(), json.loads((folder / "later.json").read_text()))


if __name__ == "__main__":
    known = json.loads(SIGNATURES.read_text()) if SIGNATURES.exists() else {}
    lines = [
        f"{json.dumps(k)}: {json.dumps(v)}"
        for k, v in sorted((public_signatures() | known).items())
    ]
    RELEASED.mkdir(exist_ok=True)
    SIGNATURES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    if not (RELEASED / talweg.__version__).exists():
        write_fixtures(RELEASED / talweg.__version__)
