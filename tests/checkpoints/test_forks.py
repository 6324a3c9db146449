"""A `DataLoader` forks its workers while a checkpoint is being written."""

import gc
import threading

import h5py
import keras
import pytest

from support.arrays import assert_identical
from support.models import fit, small_model
from talweg.callbacks import KeepCheckpoints
from talweg.checkpoints import ModelSaver
from talweg.cli import main
from talweg.optimizers import LazyAdam
from talweg.store.formats import layout

pytestmark = [pytest.mark.backend("torch"), pytest.mark.filterwarnings("ignore:.*fork")]


class FromHdf5:
    def __init__(self, path):
        self.path = path
        with h5py.File(path, "w") as file:
            file["x"] = [5, 6]

    def __len__(self):
        return 2

    def __getitem__(self, place):
        gc.collect(1)  # which must not flush or close the worker's copy of the save's file
        with h5py.File(self.path) as file:
            return int(file["x"][place])


@pytest.mark.parametrize(("incremental", "pause_in"), [(True, "HDF5"), (False, "the bulk")])
def test_workers_neither_hang_nor_harm_a_save(incremental, pause_in, tmp_path, monkeypatch):
    import torch

    owner, name = (layout._SparseFile, "write") if pause_in == "HDF5" else (layout, "pieces_of")
    original, is_writing, has_forked = getattr(owner, name), threading.Event(), threading.Event()

    def pausing(*arguments):
        if not is_writing.is_set():
            is_writing.set()
            has_forked.wait(0.3 if pause_in == "HDF5" else 20)  # there, the fork has to wait
        return original(*arguments)

    source, folder = FromHdf5(tmp_path / "data.h5"), tmp_path / "run"
    loader = torch.utils.data.DataLoader(
        source, num_workers=1, persistent_workers=True, timeout=20, multiprocessing_context="fork"
    )
    model, resumed = (small_model(LazyAdam(0.1), rows=5000) for _ in "ab")
    keeper = KeepCheckpoints(folder, "loss", background=True, incremental=incremental)

    def read_in_a_worker(epoch, logs):
        assert is_writing.wait(20)
        assert [int(x) for x in loader] == [5, 6]
        has_forked.set()

    monkeypatch.setattr(owner, name, pausing)
    forking = keras.callbacks.LambdaCallback(on_epoch_end=read_in_a_worker)
    fit(model, size=4, epochs=2, callbacks=[keeper, forking])
    # The worker is still alive, with all that it has inherited.
    assert main(["checkpoints", str(folder), "--verify"]) == 0
    assert ModelSaver(folder).resume(resumed) == 2
    assert_identical(resumed.weights, model.weights)
