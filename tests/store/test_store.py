"""The folder beneath the checkpoints, with small text files standing in for models."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from talweg.checkpoints import CheckpointError
from talweg.cli import main
from talweg.store.folder import Folder
from talweg.store.index import INDEX_NAME, ROLES
from talweg.store.ranking import Policy

pytestmark = pytest.mark.once


class Store:
    def __init__(self, path, keep_best=2, keep_latest=1, mode="min", compare_fn=None):
        self.reports, self.writes = [], 0
        policy = Policy(mode, keep_best, keep_latest, compare_fn)
        self.folder = Folder(path, policy, self.reports.append)

    def save(self, step, score=None, roles=None, name="model", content=None):
        def write(path):
            self.writes += 1
            path.write_text(content or f"step {step}")

        roles = roles or ["latest" if score is None else "best"]
        return self.folder.offer(name, step, score, roles, ".keras", write)

    def listed(self, role, name="model"):
        with self.folder.reading() as index:
            candidates = self.folder.candidates(index, name, role)
            assert not any(self.folder.damage(index, c) for c in candidates)
        return candidates

    def steps(self, role, name="model"):
        return [candidate.step for candidate in self.listed(role, name)]

    def state(self):
        return {role: self.steps(role) for role in ROLES}


def on_disk(path):
    return {p.name for p in path.iterdir()} - {INDEX_NAME, ".talweg-lock"}


def test_the_best_two_stay_and_a_loser_costs_no_write(tmp_path):
    store = Store(tmp_path)
    for step, score in enumerate([5, 3, 4, 1, 2]):
        store.save(step, score)
    assert [candidate.score for candidate in store.listed("best")] == [1, 2]
    before, reopened = on_disk(tmp_path), Store(tmp_path)
    assert reopened.save(5, 9) is None
    assert reopened.save(6, 2) is None  # a tie
    assert (reopened.writes, on_disk(tmp_path), len(before)) == (0, before, 2)


def test_only_the_evicted_file_goes(tmp_path):
    strangers = ["model-00000001.keras", "model-00000001-0123456789ab.keras", "notes.txt"]
    store = Store(tmp_path)
    for name in strangers:
        (tmp_path / name).write_text("not yours")
    for name in ("m[a]", "ma", "m"):
        for step in (1, 10, 10):
            store.save(step, name=name)
    ours = {Path(store.listed("latest", n)[0].path).name for n in ("m[a]", "ma", "m")}
    Store(tmp_path)
    assert on_disk(tmp_path) == ours | set(strangers)


def test_reopening(tmp_path):
    store = Store(tmp_path, keep_best=3, mode="max")
    for step in range(3):
        store.save(step, step)
    with pytest.raises(ValueError, match=r"mode='max'. Received: mode='min'"):
        Store(tmp_path)
    moved = Path(shutil.move(tmp_path, tmp_path.with_name("moved")))
    smaller = Store(moved, keep_best=1, mode="max")
    assert smaller.steps("best") == [2, 1, 0]
    smaller.save(3, -1)
    assert (smaller.steps("best"), len(on_disk(moved))) == ([2], 1)


def test_compare_fn_is_the_one_ordering(tmp_path):
    store = Store(tmp_path, compare_fn=lambda a, b: abs(a.score - 3) < abs(b.score - 3))
    for step, score in enumerate([0, 2.5, 9, 3.1]):
        store.save(step, score)
    assert store.steps("best") == [3, 1]


@pytest.mark.parametrize("name", ["../x", "/x", "a\\b", "", ".hidden", "C:x", "a\nb", 3])
def test_a_name_cannot_leave_the_folder(name, tmp_path):
    with pytest.raises(ValueError, match="Received: name="):
        Store(tmp_path).save(1, name=name)


DAMAGE = {
    "lost": lambda path: path.unlink(),
    "empty": lambda path: path.write_text(""),
    "cut short": lambda path: path.write_text(path.read_text()[:99]),
    "not text": lambda path: path.write_bytes(b"\xff\xfe\xfd"),
    "a list": lambda path: path.write_text("[]"),
    "outside": lambda path: path.write_text(path.read_text().replace('"model-', '"../model-')),
    "evicts outside": lambda path: path.write_text(
        path.read_text().replace('"evicted": []', '"evicted": ["../victim"]')
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_lost_or_damaged_index_costs_no_checkpoint(kind, tmp_path):
    folder, victim = tmp_path / "store", tmp_path / "victim"
    victim.touch()
    store = Store(folder)
    old = [store.save(1, 0.5), store.save(2)]
    DAMAGE[kind](folder / INDEX_NAME)
    store = Store(folder)
    for step in range(1, 5):
        store.save(step, 0.1 / step, ["best", "latest"], content="new")
    assert len(store.reports) == 1
    assert store.steps("kept") == [2, 1]
    assert [Path(candidate.path).read_text() for candidate in old] == ["step 1", "step 2"]
    assert victim.exists()


def test_an_index_from_a_later_version_is_left_alone(tmp_path):
    (tmp_path / INDEX_NAME).write_text('{"version": 2}')
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        Store(tmp_path)
    assert (tmp_path / INDEX_NAME).read_text() == '{"version": 2}'


class Killed(BaseException):
    pass


def inject(patch, number, error, for_good):
    """Fail the file operation with this number, and perhaps all later ones."""
    calls = []

    def failing(original):
        def operation(*arguments, **keywords):
            if "lock" not in str(arguments[0])[-12:]:
                calls.append(original.__name__)
                if len(calls) == number or (for_good and len(calls) > number):
                    raise error
            return original(*arguments, **keywords)

        return operation

    for name in ("fsync", "replace", "unlink", "mkdir", "rmdir"):
        patch.setattr(os, name, failing(getattr(os, name)))
    patch.setattr(Path, "write_text", failing(Path.write_text))
    return calls


@pytest.mark.parametrize("fault", ["kill", "one error", "full disk"])
def test_a_fault_at_every_file_operation(fault, tmp_path, monkeypatch):
    before = {"best": [1], "latest": [1], "kept": []}
    after = {"best": [2], "latest": [2], "kept": []}
    error = Killed() if fault == "kill" else OSError(errno.ENOSPC, "No space left on device")
    outcomes = []
    for number in range(1, 99):
        store = Store(tmp_path / str(number), keep_best=1)
        store.save(1, 0.5, ["best", "latest"])
        with monkeypatch.context() as patch:
            calls = inject(patch, number, error, for_good=fault != "one error")
            try:
                store.save(2, 0.1, ["best", "latest"])
                allowed = [after]
            except (Killed, CheckpointError) as raised:
                allowed = [before] if fault == "one error" else [before, after]
                assert fault == "kill" or "No space left" in str(raised)  # noqa: PT017
        reopened = Store(tmp_path / str(number), keep_best=1)
        outcomes.append(reopened.state())
        assert outcomes[-1] in allowed, calls
        assert len(on_disk(tmp_path / str(number))) == 1
        assert not reopened.reports
        if len(calls) < number:
            break
    assert before in outcomes
    commit = ["write_text", "fsync", "replace", "fsync"]
    assert [c for c in calls if c != "mkdir"][:9] == [*commit, *commit, "unlink"]


def test_a_read_only_folder_can_be_read_but_not_written(tmp_path, monkeypatch):
    Store(tmp_path).save(1)
    original = os.open

    def refuse(path, flags, *rest, **keywords):
        if flags & (os.O_RDWR | os.O_WRONLY):
            raise OSError(errno.EROFS, "Read-only file system")
        return original(path, flags, *rest, **keywords)

    monkeypatch.setattr(os, "open", refuse)
    store = Store(tmp_path)
    with pytest.raises(CheckpointError, match=r"Read-only file system.*as they were"):
        store.save(2)
    assert store.steps("latest") == [1]


def test_two_writers_take_turns(tmp_path):
    def write(first):
        store = Store(tmp_path, keep_best=40)
        for step in range(first, 40, 2):
            store.save(step, step)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [0, 1]))
    assert Store(tmp_path).steps("best") == list(range(40))


class StoreModel(RuleBasedStateMachine):
    """The store against plain lists of (step, score, content)."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.path, self.saves = Path(self.directory.name), 0
        self.lists = {name: {role: [] for role in ROLES} for name in ("a", "a-1")}
        self.reopen(2, 2)

    @rule(keep_best=st.integers(0, 3), keep_latest=st.integers(0, 2))
    def reopen(self, keep_best, keep_latest):
        self.counts = {"best": keep_best, "latest": keep_latest, "kept": 999}
        self.store = Store(self.path, keep_best, keep_latest)

    @rule(
        name=st.sampled_from(["a", "a-1"]),
        step=st.integers(0, 5),
        score=st.integers(0, 4),
        roles=st.sets(st.sampled_from(ROLES), min_size=1),
    )
    def save(self, name, step, score, roles):
        self.saves += 1
        new, lists = (step, score, str(self.saves)), self.lists[name]
        self.store.save(step, score, roles, name, new[2])
        for role in (role for role in ROLES if self.counts[role]):
            if role in roles:
                ordered = [new, *lists[role]]
                if role == "best":
                    ordered.sort(key=lambda entry: (entry[1], int(entry[2])))
                steps = [entry[0] for entry in ordered]
                lists[role] = [
                    e for i, e in enumerate(ordered) if role == "kept" or e[0] not in steps[:i]
                ]
            del lists[role][self.counts[role] :]

    @invariant()
    def the_folder_holds_just_what_the_lists_say(self):
        files = set()
        for name, lists in self.lists.items():
            for role, expected in lists.items():
                listed = self.store.listed(role, name)
                assert [(c.step, c.score, Path(c.path).read_text()) for c in listed] == expected
                files |= {Path(c.path).name for c in listed}
        assert on_disk(self.path) == files

    def teardown(self):
        self.directory.cleanup()


TestStoreModel = StoreModel.TestCase
TestStoreModel.settings = settings(max_examples=15, stateful_step_count=20)


def test_the_command_prints_the_ranking_and_verifies(tmp_path, capsys):
    store = Store(tmp_path)
    worse, better = store.save(1, 0.5), store.save(2, 0.25)
    assert main(["checkpoints", str(tmp_path), "--verify"]) == 0
    first, second = capsys.readouterr().out.splitlines()[2:]
    assert first.split() == ["best", "1", "2", "0.25", Path(better.path).name, "ok"]
    assert second.split()[:4] == ["best", "2", "1", "0.5"]
    Path(worse.path).write_text("step 9")
    assert main(["checkpoints", str(tmp_path), "--verify", "--json"]) == 1
    best = json.loads(capsys.readouterr().out)["names"]["model"]["best"]
    assert [row["damage"] for row in best] == [None, "its checksum differs"]
    assert main(["checkpoints", str(tmp_path / "absent")]) == 2
    assert "is no checkpoint folder" in capsys.readouterr().err


@pytest.mark.parametrize("command", [["-m", "talweg"], [Path(sys.executable).with_name("talweg")]])
def test_the_command_imports_no_back_end(command, tmp_path):
    Store(tmp_path).save(1)
    arguments = [sys.executable, "-X", "importtime", *command, "checkpoints", tmp_path]
    result = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "latest 1" in result.stdout
    assert "talweg.store.index" in imported
    assert imported.isdisjoint({"keras", "jax", "tensorflow", "torch", "numpy"})
