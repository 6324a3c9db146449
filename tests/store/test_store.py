"""The folder beneath the checkpoints, with small text files standing in for models."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from support.stores import Store, on_disk
from talweg.checkpoints import CheckpointError
from talweg.cli import main
from talweg.store import disk
from talweg.store.index import INDEX_NAME, ROLES

pytestmark = pytest.mark.once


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
    (tmp_path / INDEX_NAME).write_text('{"version": 4}')
    with pytest.raises(ValueError, match=r"version 4.*Upgrade"):
        Store(tmp_path)
    assert (tmp_path / INDEX_NAME).read_text() == '{"version": 4}'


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


@pytest.mark.parametrize("as_delta", [False, True])
@pytest.mark.parametrize("fault", ["kill", "one error", "full disk"])
def test_a_fault_at_every_file_operation(fault, as_delta, tmp_path, monkeypatch):
    before = {"best": [1], "latest": [1], "kept": []}
    after = {"best": [2], "latest": [2], "kept": []}
    error = Killed() if fault == "kill" else OSError(errno.ENOSPC, "No space left on device")
    outcomes = []
    for number in range(1, 99):
        store = Store(tmp_path / str(number), keep_best=1)
        base = store.save(0) if as_delta else None
        store.save(1, 0.5, ["best", "latest"], on=base)
        with monkeypatch.context() as patch:
            calls = inject(patch, number, error, for_good=fault != "one error")
            try:
                store.save(2, 0.1, ["best", "latest"], on=base)
                allowed = [after]
            except (Killed, CheckpointError) as raised:
                allowed = [before] if fault == "one error" else [before, after]
                assert fault == "kill" or "No space left" in str(raised)  # noqa: PT017
        reopened = Store(tmp_path / str(number), keep_best=1)
        outcomes.append(reopened.state())
        assert outcomes[-1] in allowed, calls
        reopened.save(3, 0.0, ["best", "latest"], on=base)
        assert len(on_disk(tmp_path / str(number))) == 1 + as_delta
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


def test_reading_writes_nothing(tmp_path):
    assert Store(tmp_path).steps("best") == []
    assert not list(tmp_path.iterdir())
    Store(tmp_path, mode="max").save(1, 0.5)
    (tmp_path / INDEX_NAME).unlink()
    assert Store(tmp_path).steps("kept") == [1]
    assert not (tmp_path / INDEX_NAME).exists()


def test_where_others_do_not_see_the_lock_a_reader_harms_no_save(tmp_path, monkeypatch):
    monkeypatch.setattr(disk.Disk, "_locked", lambda _: nullcontext())
    store = Store(tmp_path)
    store.save(1)
    store.save(2, then=lambda: Store(tmp_path).steps("latest"))
    assert store.steps("latest") == [2]
    with pytest.raises(CheckpointError):
        store.save(3, then=lambda: Store(tmp_path).save(4))
    assert (store.steps("latest"), len(on_disk(tmp_path))) == ([4], 1)


@pytest.mark.filterwarnings("ignore:.*flock")
def test_a_dead_writer_s_lock_ends_in_an_error_with_the_cure(tmp_path, monkeypatch):
    def no_flock(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(disk, "LOCK_SECONDS", 0.1)
    Store(tmp_path).save(1)
    (tmp_path / ".talweg-lock").write_text("12345\nanother-host\n")
    store = Store(tmp_path)
    with pytest.raises(CheckpointError, match=r"If no other process.*delete .*\.talweg-lock"):
        store.save(2)
    (tmp_path / ".talweg-lock").unlink()
    assert store.save(2).step == 2


def test_a_file_system_that_cannot_sync_still_saves(tmp_path, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.EINVAL, "Invalid argument")

    monkeypatch.setattr(os, "fsync", refuse)
    Store(tmp_path / "new").save(1)
    assert Store(tmp_path / "new").steps("latest") == [1]


def test_a_link_is_read_and_only_the_link_is_evicted(tmp_path):
    store, target = Store(tmp_path / "store"), tmp_path / "elsewhere"
    path = Path(store.save(1).path)
    path.rename(target)
    path.symlink_to(target)
    assert store.steps("latest") == [1]
    store.save(2)
    assert (path.is_symlink(), target.read_text()) == (False, "step 1")


def test_the_home_folder_and_file_urls(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    Store("~/run").save(1)
    assert Store(f"file://{tmp_path}/run").steps("latest") == [1]


def test_the_version_is_2_only_while_there_are_deltas(tmp_path):
    def version():
        return json.loads((tmp_path / INDEX_NAME).read_text())["version"]

    store = Store(tmp_path)
    base = store.save(1)
    assert version() == 1
    store.save(2, on=base)
    assert version() == 2
    (tmp_path / INDEX_NAME).unlink()
    assert Store(tmp_path).steps("kept") == [2, 1]


class StoreModel(RuleBasedStateMachine):
    """The store against plain lists of (step, score, content)."""

    def __init__(self):
        super().__init__()
        self.directory = tempfile.TemporaryDirectory()
        self.path, self.saves = Path(self.directory.name), 0
        self.lists = {name: {role: [] for role in ROLES} for name in ("a", "a-1")}
        self.needs = {}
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
        rests_on=st.sampled_from([None, *ROLES]),
    )
    def save(self, name, step, score, roles, rests_on):
        self.saves += 1
        new, lists = (step, score, str(self.saves)), self.lists[name]
        parent = next(iter(self.store.listed(rests_on, name)), None)
        self.needs[new[2]] = {new[2]} | (self.needs[lists[rests_on][0][2]] if parent else set())
        self.store.save(step, score, roles, name, new[2], on=parent)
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
        needed = set()
        for name, lists in self.lists.items():
            for role, expected in lists.items():
                listed = self.store.listed(role, name)
                assert [(c.step, c.score, Path(c.path).read_text()) for c in listed] == expected
                needed.update(*(self.needs[content] for _, _, content in expected))
        assert {(self.path / file).read_text() for file in on_disk(self.path)} == needed

    def teardown(self):
        self.directory.cleanup()


TestStoreModel = StoreModel.TestCase
TestStoreModel.settings = settings(max_examples=15, stateful_step_count=20)


def test_the_command_prints_the_ranking_and_verifies(tmp_path, capsys):
    store = Store(tmp_path)
    worse, better = store.save(1, 0.5), store.save(2, 0.25)
    assert main(["checkpoints", str(tmp_path), "--verify"]) == 0
    first, second = capsys.readouterr().out.splitlines()[2:4]
    assert first.split() == ["best", "1", "2", "0.25", "0.00", Path(better.path).name, "ok"]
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
