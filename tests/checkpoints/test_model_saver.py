"""Models into checkpoints, and back."""

import re
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest

from support.arrays import BACKEND, assert_close, assert_identical, snapshot, tensor
from support.catalogue import NESTED, in_full, wrap
from support.models import batch_norm_model, fit, small_model
from support.processes import lean_environment, run_python
from talweg import TalwegWarning
from talweg.checkpoints import Candidate, CheckpointError, ModelSaver
from talweg.optimizers import LazyAdam

each_format = pytest.mark.parametrize("save_format", ["keras", "weights"])


def constant_model(value, units=1):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(units, use_bias=False)])
    model.set_weights([np.full((1, units), value)])
    return model


def value_of(model):
    return float(model.get_weights()[0][0, 0])


def whole_model():
    return batch_norm_model(wrap(NESTED, LazyAdam(0.05)), dropout=0.25)


def whole_state(model):
    return snapshot(model.variables + model.optimizer.variables)


def files_in(folder):
    return sorted(Path(folder).glob("model-*"))


def test_scores_of_any_type_and_non_finite_ones(tmp_path):
    lines = []
    saver, model = ModelSaver(tmp_path, keep_best=1, log_fn=lines.append), constant_model(1)
    scores = [float("nan"), np.float32(0.5), tensor(0.125), -np.inf, np.array([0.25])]
    for step, score in enumerate(scores):
        saver.save_best(model, score, keras.ops.convert_to_tensor(step))
    assert saver.best() == [Candidate(str(files_in(tmp_path)[0]), 2, 0.125)]
    assert sum("not ranked" in line for line in lines) == 2
    for score in ("0.1", None, [0.1], np.ones(2)):
        with pytest.raises(ValueError, match="`score` must be one number"):
            saver.save_best(model, score, 9)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("keep_best", -1),
        ("keep_latest", 0.5),
        ("save_format", "h5"),
        ("mode", "auto"),
        ("log_fn", 1),
    ],
)
def test_a_bad_argument_is_named_and_quoted(name, value, tmp_path):
    with pytest.raises(ValueError, match=f"{name}={value!r}"):
        ModelSaver(tmp_path, **{name: value})


@pytest.mark.parametrize("save_optimizer", [True, False])
def test_one_model_in_three_roles_is_written_once_unless_it_changes(save_optimizer, tmp_path):
    saver, model = ModelSaver(tmp_path, save_optimizer=save_optimizer), small_model("adam")
    saver.save_latest(model, 1)
    saver.save_best(model, 0.5, 1)
    saver.save_keep(model, 1)
    assert saver.best() == saver.latest() == saver.kept()
    assert len(files_in(tmp_path)) == 1
    trained = fit(model)
    saver.save_latest(model, 1)
    assert len(files_in(tmp_path)) == 2
    assert_identical(keras.saving.load_model(saver.latest()[0].path).weights, trained)


@pytest.mark.parametrize("save_format", ["keras", in_full("weights")])
@pytest.mark.full("tensorflow")
def test_a_resumed_run_equals_an_unbroken_one(save_format, tmp_path):
    saver, unbroken, resumed = ModelSaver(tmp_path, 0, 1, save_format), whole_model(), whole_model()
    assert saver.resume(resumed) == 0
    fit(unbroken, size=16)
    assert saver.save_best(unbroken, 0.5, 4) is None
    saver.save_latest(unbroken, 4)
    assert ModelSaver(tmp_path).resume(resumed) == 4
    for model in (unbroken, resumed):
        fit(model, seed=2)
    assert_identical(whole_state(resumed), whole_state(unbroken))


@pytest.mark.full
def test_what_is_saved_here_resumes_on_the_next_back_end(tmp_path):
    model = whole_model()
    fit(model)
    for save_format in ("keras", "weights"):
        ModelSaver(tmp_path / save_format, save_format=save_format).save_latest(model, 6)
    run_python(
        """
        import talweg, keras, numpy as np
        from support.arrays import snapshot
        from support.catalogue import NESTED, wrap
        from support.models import batch_norm_model
        for folder in ("keras", "weights"):
            model = batch_norm_model(wrap(NESTED, talweg.optimizers.LazyAdam()), dropout=0.25)
            saver = talweg.checkpoints.ModelSaver(folder)
            if folder == "keras":
                model = keras.saving.load_model(saver.latest()[0].path)
            assert saver.resume(model) == 6
            np.savez(folder, *snapshot(model.variables + model.optimizer.variables))
        """,
        tmp_path,
        KERAS_BACKEND={"jax": "tensorflow", "tensorflow": "torch", "torch": "jax"}[BACKEND],
    )
    for save_format in ("keras", "weights"):
        assert_identical(np.load(tmp_path / f"{save_format}.npz").values(), whole_state(model))


@pytest.mark.filterwarnings("error:Skipping variable loading")
@each_format
def test_leaving_the_optimizer_out(save_format, tmp_path):
    model, other = small_model(LazyAdam(), rows=20_000), small_model(LazyAdam(), rows=20_000)
    weights = fit(model)
    saver = ModelSaver(tmp_path, save_format=save_format, save_optimizer=False)
    saved = saver.save_latest(model, 1)
    assert Path(saved.path).stat().st_size < 1.5 * 20_000 * 4 * 4
    assert model.compiled
    assert isinstance(model.optimizer, LazyAdam)
    with pytest.raises(ValueError, match="it has no optimizer state"):
        saver.resume(other)
    saver.restore(other, saved)
    assert_identical(other.weights, weights)
    other.load_weights(saved.path)
    if save_format == "keras":
        assert_identical(keras.saving.load_model(saved.path).weights, weights)


def uncompiled():
    model = small_model("sgd")
    return keras.Model(model.input, model.output)


@pytest.mark.parametrize(
    ("make", "difference"),
    [
        (lambda: small_model("adam", rows=41), r"shape \(40, 4\) for 'table/embeddings'"),
        (lambda: small_model("lamb"), r"its optimizer is \['Adam'\], and the model's is \['Lamb"),
        (lambda: small_model(keras.optimizers.Adam(amsgrad=True)), "nothing for .*velocity_hat"),
        (lambda: small_model(wrap("SWA", "adam")), "talweg>SWA"),
        (uncompiled, "not compiled"),
    ],
)
def test_state_that_does_not_fit_is_an_error_and_loads_nothing(make, difference, tmp_path):
    saver, model, other = ModelSaver(tmp_path), small_model("adam"), make()
    model.set_weights([w + 1 for w in model.get_weights()])
    saver.save_latest(model, 1)
    before = snapshot(other.weights)
    with pytest.raises(ValueError, match=difference):
        saver.resume(other)
    assert_identical(other.weights, before)


def test_resume_falls_back_past_damaged_checkpoints(tmp_path):
    saver, model = ModelSaver(tmp_path, keep_latest=2), constant_model(0)
    saved = [saver.save_best(constant_model(1), 0.5, 1)]
    saved += [saver.save_latest(constant_model(step), step) for step in (2, 3)]
    for candidate in saved[:0:-1]:
        content = bytearray(Path(candidate.path).read_bytes())
        content[len(content) // 2] ^= 1
        Path(candidate.path).write_bytes(content)
        with pytest.warns(TalwegWarning, match="is damaged and skipped"):
            assert saver.resume(model) == value_of(model) == candidate.step - 1
    with pytest.raises(CheckpointError, match="checksum differs"):
        saver.restore(model, saved[2])
    Path(saved[0].path).unlink()
    with pytest.warns(TalwegWarning), pytest.raises(CheckpointError, match="Every checkpoint"):
        saver.resume(model)


def test_the_mean_and_the_greedy_soup(tmp_path):
    saver, model = ModelSaver(tmp_path), constant_model(0)
    for step, value in enumerate([1, 11, 4, 0]):
        saver.save_best(constant_model(value), step, step)
    saver.average(model, saver.best())
    assert_close(model.weights, [[[4]]])
    used = saver.average(model, saver.best(), score_fn=lambda m: abs(value_of(m) - 2.4))
    assert [candidate.step for candidate in used] == [0, 2]
    assert_close(model.weights, [[[2.5]]])
    with pytest.raises(ValueError, match="no candidate a finite score"):
        saver.average(model, saver.best(), score_fn=lambda m: np.nan)
    assert_close(model.weights, [[[2.5]]])
    with pytest.raises(ValueError, match="does not fit"):
        saver.average(constant_model(0, units=2), saver.best())


@pytest.mark.once
@pytest.mark.full
def test_real_kills_lose_nothing():
    script = Path(__file__).parents[2] / "benchmarks" / "kills.py"
    result = subprocess.run(
        [sys.executable, script, "--kills", "3"],
        env=lean_environment(),
        capture_output=True,
        text=True,
    )
    assert re.fullmatch(r"3 kills, \d+ confirmed saves, 0 losses\n", result.stdout), result.stderr
