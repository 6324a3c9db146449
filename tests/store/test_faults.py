"""Full disks and damaged files, with plain arrays standing in for models."""

import os
from contextlib import closing
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest

from support.processes import run_python
from support.stores import Store
from talweg.store.files import CheckpointError
from talweg.store.formats import hdf5, opening, pieces
from talweg.store.formats.contents import METADATA, Contents, bytes_array
from talweg.store.formats.export import export
from talweg.store.formats.writing import Deltas, WholeFiles
from talweg.store.index import INDEX_NAME
from talweg.store.team import Team

pytestmark = pytest.mark.once
KINDS = {
    "keras": lambda folder: WholeFiles(folder, ".keras"),
    "weights": lambda folder: WholeFiles(folder, ".weights.h5"),
    "delta": Deltas,
}


def arrays_at(step, rows=9000):
    table = np.arange(rows * 8, dtype="float32").reshape(rows, 8)
    for earlier in range(step):
        table[earlier::3][:: 2 + 9 * earlier] += earlier + 1
    return {"a/vars/0": table, "b/vars/0": np.array(step), METADATA: bytes_array(b"{}")}


def save(files, step, manifest=None, **sizes):
    contents = Contents(arrays_at(step, **sizes), {}, manifest or {"optimizer": {}})
    return files.prepare(contents, "model", detach=False)(
        partial(files._folder.offer, "model", step, None, ["latest"])
    )


def resumed_step(store, **sizes):
    """Whatever it goes on from is exactly what was saved."""
    with store.folder.reading() as view:
        candidate = (chain := opening.newest(view, "model", store.reports.append, Team())).candidate
    with closing(chain):
        expected = arrays_at(candidate.step, **sizes)
        assert chain.contents.manifest == {"optimizer": {}}
        for key, array in expected.items():
            np.testing.assert_array_equal(chain.contents.arrays[key], array, strict=True)
    return candidate.step


@pytest.mark.parametrize("kind", KINDS)
def test_wherever_the_disk_fills_the_last_checkpoint_stays(kind, tmp_path):
    resource = pytest.importorskip("resource")  # Python makes an OSError of a file that is too big
    store = Store(tmp_path / "store")
    save(files := KINDS[kind](store.folder), 0)
    save(trial := KINDS[kind](Store(tmp_path / "trial").folder), 0)
    size, limits = os.path.getsize(save(trial, 1).path), resource.getrlimit(resource.RLIMIT_FSIZE)
    for room in (*range(0, size, size // 25), size - 1):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            with pytest.raises(CheckpointError, match="too large"):
                save(files, 1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (resumed_step(store), len(store.files())) == (0, 1)
    assert save(files, 1).step == resumed_step(store) == 1


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("operation", ["fsync", "replace"])
def test_whichever_sync_or_rename_fails_the_last_checkpoint_stays(
    kind, operation, tmp_path, monkeypatch
):
    store, real, calls = Store(tmp_path), getattr(os, operation), []
    save(files := KINDS[kind](store.folder), 0)

    def failing(*arguments):
        calls.append(arguments)
        if len(calls) == turn:
            raise OSError(5, "Input/output error")
        return real(*arguments)

    monkeypatch.setattr(os, operation, failing)
    for turn in range(1, 3 if operation == "replace" else 5):  # noqa: B007 (`failing` reads it)
        calls.clear()
        with pytest.raises(CheckpointError, match="Input/output"):
            save(files, 1)
        assert resumed_step(store) == 0


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("stride", [199, pytest.param(29, marks=pytest.mark.full)])
def test_without_the_index_no_flipped_bit_goes_unnoticed(kind, stride, tmp_path):
    store = Store(tmp_path, keep_latest=2)
    save(files := KINDS[kind](store.folder), 0, rows=150)
    path = Path(save(files, 1, rows=150).path)
    (tmp_path / INDEX_NAME).unlink()
    sound, steps = path.read_bytes(), []
    for place in range(0, len(sound), stride):
        damaged = bytearray(sound)
        damaged[place] ^= 1 << place % 8
        path.write_bytes(damaged)
        steps.append(resumed_step(store, rows=150))
    assert steps.count(0) > len(steps) / 3  # the other bits are padding


def test_a_chain_is_read_and_exported_in_pieces(tmp_path, monkeypatch):
    store, largest, read = Store(tmp_path / "store"), [], h5py.Dataset.read_direct
    files = Deltas(store.folder)
    newest = [save(files, step, rows=60_000) for step in range(3)][-1]
    assert ".delta." in newest.path

    def noting(dataset, target, *arguments):
        largest.append(target.nbytes)
        read(dataset, target, *arguments)

    monkeypatch.setattr(pieces, "PIECE_SIZE", 100_000)
    monkeypatch.setattr("talweg.store.formats.delta_file._MOST_IDS_IN_MEMORY", 10_000)
    monkeypatch.setattr(h5py.Dataset, "read_direct", noting)
    assert resumed_step(store, rows=60_000) == 2
    with store.folder.reading() as view, closing(opening.opened(view, newest)) as chain:
        export(chain.contents, tmp_path / "plain.weights.h5")
    assert 0 < max(largest) <= 100_000
    with h5py.File(tmp_path / "plain.weights.h5") as file:
        np.testing.assert_array_equal(file["a/vars/0"][...], arrays_at(2, 60_000)["a/vars/0"])
        hdf5.check_digests(file)


@pytest.mark.parametrize("how", ["external", "virtual", "link"])
def test_a_file_that_points_to_another_is_refused(how, tmp_path):
    store, other = Store(tmp_path / "store"), tmp_path / "other.h5"
    path = save(KINDS["weights"](store.folder), 0).path
    with h5py.File(other, "w") as file:
        file["x"] = np.ones(3)
    with h5py.File(path, "r+") as file:
        if how == "external":
            file.create_dataset("c", (3,), "uint8", external=[(str(other), 0, 3)])
        elif how == "virtual":
            layout = h5py.VirtualLayout((3,), "float64")
            layout[:] = h5py.VirtualSource(str(other), "x", (3,))
            file.create_virtual_dataset("c", layout)
        else:
            file["c"] = h5py.ExternalLink(str(other), "x")
    (tmp_path / "store" / INDEX_NAME).unlink()
    with pytest.raises(CheckpointError):
        resumed_step(store)
    assert "stored in another file" in store.reports[-1]


def test_a_sound_copy_takes_the_rank_of_a_damaged_best(tmp_path):
    store = Store(tmp_path)
    Path(store.save(1, 0.5, ["latest", "best"]).path).write_text("stop 1")
    again = store.save(1, 0.5, ["latest", "best"])
    store.save(2, 0.9, ["latest"])
    assert store.listed("best") == [again]


def test_only_one_of_many_checkpoints_of_weights_alone_is_opened(tmp_path, monkeypatch):
    store, opened, real = Store(tmp_path), [], opening.Chain
    for step in range(9):
        contents = Contents(arrays_at(0, 3), {}, {"optimizer": None})
        KINDS["keras"](store.folder).prepare(contents, "model", False)(
            partial(store.folder.offer, "model", step, None, ["kept"])
        )
    monkeypatch.setattr(opening, "Chain", lambda *a, **k: opened.append(a) or real(*a, **k))
    with store.folder.reading() as view:
        candidate = (chain := opening.newest(view, "model", store.reports.append, Team())).candidate
    chain.close()
    assert (candidate.step, len(opened)) == (8, 2)


@pytest.mark.full
def test_a_background_save_outlives_an_error_that_ends_the_program(tmp_path):
    program = """
        import sys, time, keras, numpy as np, talweg
        from talweg.store.formats import keras_file

        write = keras_file.write
        keras_file.write = lambda *arguments: (time.sleep(1), write(*arguments))
        model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        keeper = talweg.callbacks.KeepCheckpoints("run", "loss", background=True)
        end = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: sys.exit())
        model.fit(np.ones((2, 1)), np.ones((2, 1)), callbacks=[keeper, end], verbose=0)
    """
    run_python(program, tmp_path)
    assert Store(tmp_path / "run").steps("latest") == [1]
