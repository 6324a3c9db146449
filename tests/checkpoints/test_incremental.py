"""Models in a store that writes only what has changed."""

import json
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import keras
import pytest

from support.arrays import assert_identical
from support.catalogue import NESTED, in_full, wrap
from support.models import fit, small_model
from support.processes import finish, lean_environment, start_python
from talweg.checkpoints import ModelSaver
from talweg.cli import main
from talweg.optimizers import LazyAdam

ROOT = Path(__file__).parents[2]
OPTIMIZERS = {
    "lazy": lambda: wrap("MovingAverage", LazyAdam(0.1, state_dtype="bfloat16")),
    "nested": lambda: wrap(NESTED, LazyAdam(0.1)),
    "Keras's": lambda: keras.optimizers.Adam(0.1),
}


def state_of(model):
    return model.variables + model.optimizer.variables


@pytest.mark.stack
@pytest.mark.parametrize("kind", ["lazy", in_full("nested"), in_full("Keras's")])
def test_a_delta_is_small_and_restores_and_exports_bit_for_bit(kind, tmp_path, capsys):
    model, other = (small_model(OPTIMIZERS[kind](), rows=100_000) for _ in "ab")
    for step in (1, 2):  # each by a saver of its own, as after a kill
        fit(model)
        saved = ModelSaver(tmp_path, incremental=True).save_latest(model, step)
    assert ModelSaver(tmp_path).resume(other) == 2
    assert_identical(state_of(other), state_of(model))
    assert main(["checkpoints", str(tmp_path), "--export", str(tmp_path / "plain.keras")]) == 0
    assert_identical(state_of(keras.saving.load_model(tmp_path / "plain.keras")), state_of(model))
    assert Path(saved.path).stat().st_size < (tmp_path / "plain.keras").stat().st_size / 15
    capsys.readouterr()
    assert main(["checkpoints", str(tmp_path), "--json", "--verify"]) == 0
    [row] = json.loads(capsys.readouterr().out)["names"]["model"]["latest"]
    assert (row["size"], len(row["rests_on"])) == (Path(saved.path).stat().st_size, 1)


def test_a_save_copies_no_table(tmp_path):
    ids = keras.Input((), dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(100_000, 64)(ids))
    model.compile(LazyAdam(), "mse")
    saver = ModelSaver(tmp_path, incremental=True)
    saver.save_latest(model, 1)
    tracemalloc.start()  # it sees NumPy's memory
    saver.save_latest(model, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100_000 * 64 * 4 / 2


@pytest.mark.once
def test_what_cannot_be_exported(tmp_path, capsys):
    saver = ModelSaver(tmp_path, save_format="weights", incremental=True)
    saved = saver.save_latest(model := small_model("sgd"), 7)
    with pytest.raises(ValueError, match="has no architecture"):
        saver.export(saved, tmp_path / "a.keras")
    with pytest.raises(ValueError, match=r"must end in.*a\.h5"):
        saver.export(saved, tmp_path / "a.h5")
    command = ["checkpoints", str(tmp_path), "--export", str(tmp_path / "a.weights.h5"), "--pick"]
    assert main([*command, "best"]) == 2
    assert "the steps [7]. Received: --pick best" in capsys.readouterr().err
    assert main([*command, "7"]) == 0
    model.load_weights(tmp_path / "a.weights.h5")


@pytest.mark.once
@pytest.mark.full
def test_the_first_release_deletes_nothing_in_a_folder_of_deltas(tmp_path):
    archive = subprocess.run(["git", "archive", "cddd247", "src"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("This copy of the project has no history.")
    (tmp_path / "old.tar").write_bytes(archive.stdout)
    shutil.unpack_archive(tmp_path / "old.tar", tmp_path / "old", filter="data")
    model = small_model(LazyAdam(0.1), rows=20_000)
    for folder, incremental in (("deltas", True), ("no index", True), ("plain", False)):
        saver = ModelSaver(tmp_path / folder, incremental=incremental)
        for step in (1, 2):
            fit(model)
            saver.save_latest(model, step)
    (tmp_path / "no index" / "talweg-index.json").unlink()
    before = set(tmp_path.glob("*/model-*"))
    program = """
        import sys
        sys.path.insert(0, "old/src")
        import talweg, pytest
        from support.models import small_model
        assert "old" in talweg.__file__
        model = small_model(talweg.optimizers.LazyAdam(), rows=20_000)
        with pytest.raises(ValueError, match="version 2.*Upgrade"):
            talweg.checkpoints.ModelSaver("deltas")
        for step in (0, 1):
            talweg.checkpoints.ModelSaver("no index").save_latest(model, step)
        assert talweg.checkpoints.ModelSaver("plain").resume(model) == 2
    """
    finish(start_python(program, tmp_path))
    assert len(before) == 5
    assert before <= set(tmp_path.glob("*/model-*"))


@pytest.mark.once
@pytest.mark.full
def test_real_kills_lose_no_delta():
    command = [sys.executable, ROOT / "benchmarks" / "kills.py", "--kills", "3", "--incremental"]
    result = subprocess.run(command, env=lean_environment(), capture_output=True, text=True)
    assert result.stdout.endswith(" 0 losses\n"), result.stderr


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_backbone_under_lora_is_stored_once(dtype, tmp_path):
    inputs = hidden = keras.Input((2, 256), dtype=dtype)
    for _ in range(2):
        hidden = (attention := keras.layers.MultiHeadAttention(4, 64, dtype=dtype))(hidden, hidden)
        attention.query_dense.enable_lora(2)
    model, saver = keras.Model(inputs, hidden), ModelSaver(tmp_path, incremental=True)
    for step in (1, 2):
        for factor in (weight for weight in model.weights if "lora" in weight.name):
            factor.assign(factor + 0.125)
        saved = saver.save_latest(model, step)
    assert Path(saved.path).stat().st_size < 256 * 256 * 2
