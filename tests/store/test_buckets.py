"""A checkpoint folder in object storage."""

import sys
import uuid
from pathlib import Path

import fsspec
import keras
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from support.arrays import assert_identical
from support.models import data, small_model
from support.s3 import s3_server
from support.stores import Store
from talweg.callbacks import KeepCheckpoints
from talweg.checkpoints import CheckpointError, ModelSaver
from talweg.cli import main
from talweg.optimizers import LazyAdam
from talweg.store import bucket
from talweg.store.index import INDEX_NAME

pytestmark = pytest.mark.once
ATTEMPTS = 4


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(bucket, "RETRY_SECONDS", (0, 0, 0))


@pytest.fixture(scope="module")
def switch():
    with s3_server("checkpoints") as switch:
        yield switch


@pytest.fixture(params=["memory", pytest.param("s3", marks=pytest.mark.full)])
def url(request):
    if request.param == "s3":
        request.getfixturevalue("switch")
    return f"{request.param}://checkpoints/{uuid.uuid4().hex}"


def test_a_run_goes_on_from_a_bucket(url, tmp_path, capsys, monkeypatch):
    def train(folder, epochs):
        model = small_model(LazyAdam(0.1), rows=20_000)
        keeper = KeepCheckpoints(folder, "loss", keep_best=1, incremental=True, background=True)
        keeper.fit(model, *data(), epochs=epochs, verbose=0)
        return model.weights, keeper.saver.latest()[0].path

    monkeypatch.chdir(tmp_path)
    train(url, 1)
    weights, path = train(url, 2)
    assert (path.startswith(f"{url}/model-00000002"), path.endswith(".delta.h5")) == (True, True)
    assert not list(tmp_path.iterdir())
    assert_identical(weights, train("local", 2)[0])
    assert main(["checkpoints", url, "--verify"]) == 0
    assert "(delta 1 on the base model-00000001" in capsys.readouterr().out
    assert main(["checkpoints", url, "--export", "plain.keras"]) == 0
    assert main(["checkpoints", url, "--export", "served.keras", "--no-optimizer"]) == 0
    assert_identical(keras.saving.load_model("served.keras").weights, weights)


def test_reading_writes_nothing_and_a_second_writer_is_noticed(url):
    first, second = Store(url), Store(url)
    assert first.steps("latest") == first.folder.place.names() == []
    first.save(1)
    second.save(2)
    with pytest.raises(CheckpointError, match="another process has saved there"):
        first.save(3)

    def take_over():
        with first.folder.reading(to_go_on=True):
            first.save(5)

    with pytest.raises(CheckpointError):
        second.save(4, then=take_over)
    assert (first.steps("latest"), len(first.files())) == ([5], 1)


@pytest.mark.parametrize("failures", [ATTEMPTS - 1, ATTEMPTS, 999])
def test_an_outage_at_every_request(failures, monkeypatch):
    outcomes = []
    for number in range(1, 99):
        store, calls = Store(url := f"memory://outage/{uuid.uuid4().hex}"), []
        base = store.save(0)
        store.save(1, on=base)

        def failing(original, calls=calls, number=number):
            def request(*arguments, **keywords):
                calls.append(original.__name__)
                if number <= len(calls) < number + failures:
                    raise RuntimeError("no route")
                return original(*arguments, **keywords)

            return request

        with monkeypatch.context() as patch:
            for name in ("cat_file", "ls", "pipe_file", "put_file", "rm_file", "size"):
                patch.setattr(MemoryFileSystem, name, failing(getattr(MemoryFileSystem, name)))
            try:
                outcomes.append(store.save(2, on=base).step)
            except CheckpointError as error:
                assert f"no route'), in {ATTEMPTS} attempts" in str(error)  # noqa: PT017
                outcomes.append(1)
        assert Store(url).steps("latest") == outcomes[-1:], calls
        store.save(3, on=base)
        assert len(store.files()) == 2
        if len(calls) < number:
            break
    assert set(outcomes) == ({2} if failures < ATTEMPTS else {1, 2})


@pytest.mark.full
@pytest.mark.parametrize("cut", ["model-00000002", INDEX_NAME])
def test_an_upload_that_is_cut_off_loses_nothing(cut, switch):
    store = Store(url := f"s3://checkpoints/{uuid.uuid4().hex}")
    store.save(1)
    switch.cuts, switch.dropped = lambda method, path: method == "PUT" and cut in path, 0
    try:
        with pytest.raises(CheckpointError, match="as they were"):
            store.save(2, content="x" * 3_000_000)
    finally:
        switch.cuts = lambda method, path: False
    assert ATTEMPTS <= switch.dropped <= 4 * ATTEMPTS
    assert (Store(url).steps("latest"), len(store.files())) == ([1], 1)
    assert store.save(2).step == 2


def test_a_bucket_that_does_not_answer_is_not_taken_for_empty_or_damaged(monkeypatch):
    saver = ModelSaver(f"memory://silent/{uuid.uuid4().hex}")
    saver.save_latest(model := small_model("sgd"), 1)
    for name in ("get_file", "cat_file"):
        monkeypatch.setattr(MemoryFileSystem, name, lambda *_: 1 / 0)
        with pytest.raises(CheckpointError, match=r"Could not read.*ZeroDivisionError"):
            saver.resume(model)


def test_a_url_never_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Store(Path("memory://as/a/path")).save(1)
    assert fsspec.filesystem("memory").exists(f"/as/a/path/{INDEX_NAME}")
    with pytest.raises(ValueError, match="dir='nowhere://bucket/run'"):
        ModelSaver("nowhere://bucket/run")
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"gcsfs.*dir='gs://bucket/run'"):
        ModelSaver("gs://bucket/run")
    assert not list(tmp_path.iterdir())


def test_a_store_that_takes_no_options_and_keeps_listings_and_one_that_forbids(tmp_path):
    from fsspec import register_implementation
    from fsspec.implementations.memory import MemoryFileSystem

    from talweg.store.bucket import Bucket

    class Strict(MemoryFileSystem):
        """Like SFTP in its arguments, the Hub in its listings, and GCS in its errors."""

        protocol, listing, refusals = "strict", None, 0

        def __init__(self):
            super().__init__()

        def invalidate_cache(self, path=None):
            self.listing = None

        def ls(self, path, **options):
            self.listing = self.listing or super().ls(path, **options)
            return self.listing

        def cat_file(self, path):
            Strict.refusals += 1
            raise OSError(f"Forbidden: {path}")

    register_implementation("strict", Strict, clobber=True)
    bucket = Bucket(f"strict://{tmp_path.name}/run")
    for names in (["a"], ["a", "b"]):
        bucket.write(names[-1], "text")
        assert sorted(bucket.names()) == names
    with pytest.raises(PermissionError):
        bucket.read("a")
    assert Strict.refusals == 1
