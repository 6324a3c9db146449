"""`KeepCheckpoints.fit` in several processes, against the same run in one."""

import json
import shutil
import signal
from pathlib import Path

import keras
import numpy as np
import pytest

from support import shared_runs
from support.arrays import BACKEND, assert_close, assert_identical
from support.s3 import s3_server
from support.shared_runs import LAYOUTS
from support.workers import run_workers, started
from talweg import TalwegWarning
from talweg.checkpoints import ModelSaver
from talweg.cli import main

pytestmark = [pytest.mark.backend("jax", "torch"), pytest.mark.full]


def noted(folder, name, count):
    """All workers must have had the same."""
    first, *others = (list(np.load(folder / f"{name}-{n}.npz").values()) for n in range(count))
    for other in others:
        assert_identical(other, first)
    return first


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    return shared_runs.train(tmp_path_factory.mktemp("alone"))


@pytest.fixture(scope="module")
def of_two(tmp_path_factory):
    run_workers(shared_runs.unbroken_and_stopped, 2, folder := tmp_path_factory.mktemp("two"))
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_workers_end_as_one_process_does(of_two, alone, layout):
    assert_close(noted(of_two, layout, 2), alone, atol=1e-5)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_one_process_goes_on_from_two(of_two, alone, layout, tmp_path):
    shutil.copytree(of_two / f"{layout}-begun", tmp_path / "run")
    assert_close(shared_runs.train(tmp_path / "run"), alone, atol=1e-5)


def test_three_workers_go_on_from_two_and_from_one(of_two, alone, tmp_path):
    shutil.copytree(of_two / f"{LAYOUTS[-1]}-begun", tmp_path / "two-begun")
    handler = signal.getsignal(signal.SIGTERM)
    shared_runs.train_until_signal(tmp_path / "one-begun", 7)
    signal.signal(signal.SIGTERM, handler)
    run_workers(shared_runs.going_on_from_others, 3, tmp_path)
    for name in ("one-begun", "two-begun"):
        assert_close(noted(tmp_path, name, 3), alone, atol=1e-5)


@pytest.mark.filterwarnings("ignore:The run ends on an average")
def test_saving_by_hand_and_exporting(tmp_path):
    run_workers(shared_runs.saving_by_hand, 2, tmp_path, devices=2)
    expected = shared_runs.train(tmp_path / "alone", epochs=1)
    for layout in (path.name.removesuffix("-run") for path in tmp_path.glob("*-run")):
        trained = noted(tmp_path, f"{layout}-trained", 2)
        assert_close(trained, expected, atol=1e-5)
        saver = ModelSaver(tmp_path / layout)
        saver.export(saver.latest()[0], tmp_path / f"{layout}.keras")
        state = shared_runs.state_of(keras.saving.load_model(tmp_path / f"{layout}.keras"))
        assert_identical(state, trained[: len(state)])
        assert main(["checkpoints", str(tmp_path / f"{layout}-run"), "--verify"]) == 0


def test_other_features_do_what_they_do_in_one_process(tmp_path, monkeypatch):
    run_workers(shared_runs.features, 2, tmp_path / "two")
    monkeypatch.chdir(tmp_path)
    for feature in shared_runs.FEATURES:
        assert_close(noted(tmp_path / "two", feature.__name__, 2), feature(), atol=1e-5)


def test_what_cannot_work_is_refused_before_the_first_step(tmp_path):
    run_workers(shared_runs.refusals, 2, tmp_path)
    assert not list(tmp_path.glob("run/model-*"))


def test_a_save_that_fails_in_one_worker_fails_in_all_and_loses_nothing(tmp_path, alone):
    run_workers(shared_runs.failing_saves, 2, tmp_path)
    assert_close(noted(tmp_path, "after", 2), alone, atol=1e-5)


@pytest.mark.parametrize("victim", [0, 1] if BACKEND == "jax" else [0])
def test_when_one_is_killed_in_a_save_the_others_end(victim, tmp_path, alone):
    with started(shared_runs.killed_in_a_save, 2, tmp_path, VICTIM=str(victim)) as workers:
        for worker in workers:
            worker.communicate(timeout=300)
    assert workers[victim].returncode == -signal.SIGKILL
    assert workers[1 - victim].returncode != 0
    assert ModelSaver(tmp_path / "run").latest()[0].step == 6
    assert_close(shared_runs.train(tmp_path / "run"), alone, atol=1e-5)
    assert not list(tmp_path.glob("run/.talweg-tmp-*"))


def test_in_a_bucket(tmp_path, alone):
    with s3_server("shared") as server:
        settings = {"BUCKET": json.dumps(server.settings)}
        run_workers(shared_runs.in_a_bucket, 2, tmp_path, **settings)
    assert_close(noted(tmp_path, "bucket", 2), alone, atol=1e-5)


@pytest.mark.backend("jax")
def test_each_worker_reads_only_its_own_rows(tmp_path):
    run_workers(shared_runs.reading_own_rows, 2, tmp_path)
    assert len(list(tmp_path.glob("run/*.part-0-*"))) == len(list(tmp_path.glob("run/*.part-1-*")))


@pytest.mark.backend("jax")
def test_a_checkpoint_with_a_damaged_part_is_passed_over(of_two, alone, tmp_path):
    shutil.copytree(of_two / "sharded-begun", tmp_path / "run")
    (part,) = tmp_path.glob("run/model-00000007-*.part-1-*")
    part.write_bytes(part.read_bytes()[:-1])
    with pytest.warns(TalwegWarning, match="damaged and skipped"):
        assert_close(shared_runs.train(tmp_path / "run"), alone, atol=1e-5)


@pytest.mark.backend("torch")
def test_copies_follow_the_first_worker_s_initial_weights(tmp_path):
    run_workers(shared_runs.from_other_initial_weights, 2, tmp_path)
    for rule in ("LazyAdam", "Adam"):
        assert noted(tmp_path, rule, 2)


def test_the_manual_s_script(tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "distributed.md").read_text()
    first, second = run_workers(page.partition("```py\n")[2].partition("```")[0], 2, tmp_path)
    assert "Epoch 3/3" in first
    assert "Epoch" not in second
    scores = [each.score for each in ModelSaver(tmp_path / "run").best()]
    assert len(scores) == 3
    assert scores[0] < scores[-1] / 2
    assert bool(list(tmp_path.glob("run/*.part-1-*"))) == (BACKEND == "jax")
