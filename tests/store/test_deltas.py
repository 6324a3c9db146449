"""Deltas, with plain arrays standing in for models."""

import pickle
import tempfile
from contextlib import closing
from functools import partial
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule

from support.stores import Store, on_disk
from talweg.store.files import CheckpointError
from talweg.store.formats import kept_hashes, opening, pieces
from talweg.store.formats.baseline import MOST_DELTAS
from talweg.store.formats.contents import Contents
from talweg.store.formats.hashing import row_hashes
from talweg.store.formats.writing import Deltas
from talweg.store.index import ROLES
from talweg.store.team import Team

pytestmark = pytest.mark.once


class Series:
    def __init__(self, path, **counts):
        self.store = Store(path, **counts)
        self.deltas = Deltas(self.store.folder)

    def save(self, arrays, step, roles=("latest",), score=None):
        contents = Contents(arrays, {}, {"optimizer": None})
        put = partial(self.store.folder.offer, "model", step, score, roles)
        return self.deltas.prepare(contents, "model", detach=False)(put)

    def chain(self, candidate):
        with self.store.folder.reading() as view:
            return [Path(view.place.locate(file)) for file in view.chain(candidate)]

    def read(self, candidate):
        with self.store.folder.reading() as view, closing(opening.opened(view, candidate)) as chain:
            return frozen(chain.contents.arrays)


def frozen(arrays):
    return {key: (x.shape, x.dtype, x.tobytes()) for key, x in arrays.items()}


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("width", [2, 3, 8, 65])
def test_any_flipped_bit_and_any_two_flipped_signs_change_a_row_s_hash(width, dtype):
    size = width * np.dtype(dtype).itemsize
    row = np.random.default_rng(0).integers(0, 256, size, "uint8")
    single = np.packbits(np.eye(8 * size, dtype="uint8"), axis=1)
    signs = single[8 * (np.dtype(dtype).itemsize - 1) :: 8 * np.dtype(dtype).itemsize]
    first, second = np.triu_indices(width, 1)
    flips = np.concatenate([single, signs[first] ^ signs[second], np.zeros((4096, size), "uint8")])
    hashes = row_hashes((row ^ flips).view(dtype))
    assert np.count_nonzero(hashes == hashes[-1]) == 4096


def test_threads_and_machine_code_give_numpy_s_hashes_of_small_pieces():
    table = np.random.default_rng(0).random((70_001, 70), "float32")
    joined = np.concatenate([row_hashes(piece) for piece in np.array_split(table, 50)])
    assert np.array_equal(row_hashes(table), joined)


@pytest.mark.parametrize(
    ("touched", "same_rows", "mean_share"),
    [(400, True, 0.07), (400, False, 0.11), (10, False, 0.04)],
)
def test_the_chain_and_the_disk_stay_bounded(touched, same_rows, mean_share, tmp_path):
    series, random, sizes = Series(tmp_path), np.random.default_rng(0), []
    table = random.random((10_000, 64), "float32")
    for step in range(60):
        table[:touched] += same_rows
        table[random.choice(len(table), touched, replace=False)] += not same_rows
        chain = series.chain(saved := series.save({"table": table}, step))
        sizes.append(chain[-1].stat().st_size)
        assert len(chain) <= (2 if same_rows else 1 + MOST_DELTAS)
        assert on_disk(tmp_path) == {path.name for path in chain}
        assert sum(path.stat().st_size for path in chain) < 1.8 * table.nbytes
    assert np.mean(sizes) < mean_share * table.nbytes
    assert series.read(saved) == frozen({"table": table})


def test_the_hashes_of_many_rows_lie_in_a_file_and_give_the_same_deltas(tmp_path, monkeypatch):
    def sizes_of_chain(folder):
        series, table = Series(tmp_path / folder), np.zeros((10_000, 8), "float32")
        for step in range(4):
            table[step::997] += 1
            series = Series(tmp_path / folder) if step == 3 else series
            saved = series.save({"table": table}, step)
            assert series.read(saved) == frozen({"table": table})
        return [path.stat().st_size for path in series.chain(saved)]

    expected = sizes_of_chain("memory")
    monkeypatch.setattr(kept_hashes, "MOST_IN_MEMORY", 100)
    for module in (kept_hashes, pieces):
        monkeypatch.setattr(module, "PIECE_SIZE", 4000)
    assert sizes_of_chain("file") == expected
    kept = kept_hashes.KeptHashes(1000)
    kept.replace(990, np.arange(10, dtype="uint64"))
    assert np.concatenate(list(pickle.loads(pickle.dumps(kept)).pieces())).sum() == 45
    fresh = Series(tmp_path / "no room")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(CheckpointError, match="TMPDIR"):
        fresh.save({"table": np.zeros((10_000, 8), "float32")}, 0)


@pytest.mark.parametrize("reopens", [False, True])
def test_nothing_is_built_on_a_damaged_link(reopens, tmp_path):
    series, table = Series(tmp_path), np.zeros((1000, 8), "float32")
    base = Path(series.save({"table": table}, 0).path)
    base.write_bytes(base.read_bytes()[:-1])
    series = Series(tmp_path) if reopens else series
    table[0] = 1
    assert series.read(series.save({"table": table}, 1)) == frozen({"table": table})


def test_a_damaged_link_falls_back_to_the_one_before(tmp_path):
    series, table, reports = Series(tmp_path), np.zeros((10_000, 8), "float32"), []
    for step in range(4):
        table[100 * step : 100 * step + 100] = 1
        chain = series.chain(series.save({"table": table}, step))
    chain[2].write_bytes(b"")
    with series.store.folder.reading() as view:
        found = opening.newest(view, "model", reports.append, Team())
    with closing(found):
        assert (found.candidate.step, found.contents.arrays["table"][:, 0].sum()) == (1, 200)
    assert f"it rests on {chain[2].name!r}" in reports[0]


class DeltaModel(RuleBasedStateMachine):
    """Every listed checkpoint is what the arrays were when it was saved."""

    def __init__(self):
        super().__init__()
        self.directory, self.saved = tempfile.TemporaryDirectory(), {}
        self.path, self.random = Path(self.directory.name), np.random.default_rng(0)
        self.arrays = {"frozen": np.ones((9000, 8), "float32"), "empty": np.ones((0, 2), "int32")}
        self.reopen()

    @rule()
    def reopen(self):
        self.series = Series(self.path)

    @rule(
        key=st.sampled_from(["a", "b/c"]),
        shape=st.sampled_from([(), (3,), (3000,), (500, 3, 2), (501, 3, 2)]),
        dtype=st.sampled_from(["float32", "int16", ml_dtypes.bfloat16]),
    )
    def replace(self, key, shape, dtype):
        self.arrays[key] = np.zeros(shape, dtype)

    @rule()
    def drop(self):
        self.arrays.pop("a", None)

    @rule(
        roles=st.sets(st.sampled_from(ROLES), min_size=1),
        score=st.integers(0, 9),
        changes=st.lists(st.sampled_from([0, 1, 50, 3000]), min_size=1, max_size=3),
    )
    def change_and_save(self, roles, score, changes):
        for count in changes:
            for array in self.arrays.values():
                if array.size:  # to one of few values, so that rows also change back
                    places = self.random.integers(0, min(array.size, 20 * count + 1), count)
                    array.reshape(-1)[places] = self.random.integers(0, 2)
            self.saved[step := len(self.saved)] = frozen(self.arrays)
            self.series.save(self.arrays, step, roles, score)

    @invariant()
    def all_are_whole_and_nothing_else_is_kept(self):
        listed = {each for role in ROLES for each in self.series.store.listed(role)}
        for candidate in listed:
            assert self.series.read(candidate) == self.saved[candidate.step]
        assert on_disk(self.path) == {p.name for each in listed for p in self.series.chain(each)}

    def teardown(self):
        self.directory.cleanup()


TestDeltaModel = DeltaModel.TestCase
TestDeltaModel.settings = settings(max_examples=6, stateful_step_count=15)
