"""Whatever `model.fit` takes trains alike in a run, and goes on at the very batch."""

import time
import warnings
from pathlib import Path

import keras
import numpy as np
import pytest

from support.arrays import BACKEND, assert_close, assert_identical, snapshot
from support.catalogue import in_full
from support.models import data, small_model
from support.processes import start_python
from support.runs import Stop, run_in_pieces
from talweg import TalwegWarning
from talweg.backend.streams.sparse import irregular_samples
from talweg.callbacks import KeepCheckpoints
from talweg.optimizers import SGD

X, Y = data(22)
TOKENS = np.arange(22 * 5).reshape(22, 5) % 7 + 1
LENGTHS = np.repeat([2, 3, 3, 3, 3, 3], 4)[:22]  # most pairs of batches have one shape
pytestmark = pytest.mark.filterwarnings("ignore:.*it runs Python code:talweg.TalwegWarning")


class InOrder(keras.utils.PyDataset):
    length = 6

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


class Shuffling(InOrder):
    """As they are usually written: with the global generator, in a hook and in a batch."""

    def __init__(self, **workers):
        super().__init__(**workers)
        self.order = np.arange(len(X))

    def __getitem__(self, index):
        chosen = self.order[4 * index : 4 * index + 4]
        is_threaded = self.workers > 1 and not self.use_multiprocessing
        return X[chosen], Y[chosen] + np.float32(0 if is_threaded else np.random.rand())

    def on_epoch_end(self):
        np.random.shuffle(self.order)


class Resized(InOrder):
    def __init__(self, *lengths):
        super().__init__()
        self.length, *self.later = lengths

    def on_epoch_begin(self):
        self.length = self.later.pop(0) if self.later else self.length


class Padded(InOrder):
    def __getitem__(self, index):
        rows = slice(4 * index, 4 * index + 4)
        return TOKENS[rows, : LENGTHS[rows].max()], Y[rows]


def tf_data(rows=slice(None), seed=3):
    tf = pytest.importorskip("tensorflow")
    return tf.data.Dataset.from_tensor_slices((X[rows], Y[rows])).shuffle(22, seed=seed)


def interleaved_files(shuffle_within=False):
    tf = pytest.importorskip("tensorflow")
    for part in range(3):
        Path(f"part-{part}.txt").write_text("\n".join(map(str, range(part, 22, 3))))

    def lines(path):
        read = tf.data.TextLineDataset(path)
        return read.shuffle(8, seed=2) if shuffle_within else read

    def sample(line):
        return tuple(tf.gather(each, tf.strings.to_number(line, tf.int32)) for each in (X, Y))

    files = tf.data.Dataset.list_files("part-*.txt", seed=1)
    return files.interleave(lines, cycle_length=2).shuffle(5, seed=4).map(sample).batch(4)


def captured():
    tf, inner = pytest.importorskip("tensorflow"), tf_data(slice(11))
    return tf.data.Dataset.range(2).flat_map(lambda _: inner).batch(4)


def loader(kind, **arguments):
    torch = pytest.importorskip("torch")

    class Unsized(torch.utils.data.IterableDataset):
        def __iter__(self):
            return ((X[i], Y[i]) for i in np.random.permutation(22))

    class Sharded(torch.utils.data.IterableDataset):
        """Its 20 samples make five batches by its length, and six in two workers."""

        def __len__(self):
            return 20

        def __iter__(self):
            return ((X[i], Y[i]) for i in range(torch.utils.data.get_worker_info().id, 20, 2))

    class Overestimated(Unsized):
        def __len__(self):
            return 32

    pairs = torch.utils.data.TensorDataset(*map(torch.from_numpy, (X, Y)))
    datasets = {"sized": pairs, "unsized": Unsized(), "sharded": Sharded()}
    return torch.utils.data.DataLoader(datasets.get(kind, Overestimated()), 4, **arguments)


def of_grain():
    return pytest.importorskip("grain").MapDataset.source(list(zip(X, Y, strict=True))).shuffle(5)


def grain_loader():
    grain = pytest.importorskip("grain")
    sampler = grain.samplers.IndexSampler(22, shuffle=True, num_epochs=1, seed=2)
    source, batches = list(zip(X, Y, strict=True)), grain.transforms.Batch(4)
    return grain.DataLoader(data_source=source, sampler=sampler, operations=[batches])


def generator():
    while True:
        chosen = np.random.choice(22, 4)
        yield X[chosen], Y[chosen]


def frame(library):
    columns = {name: (TOKENS[:, place] / 7) for place, name in enumerate("abcde")}
    return {"x": pytest.importorskip(library).DataFrame(columns), "y": Y, "batch_size": 4}


def sparse(library):
    dense = np.where(TOKENS > 4, TOKENS / 7, 0).astype("float32")
    make = {
        "scipy.sparse": lambda module: module.coo_matrix(dense),
        "tensorflow": lambda module: module.sparse.from_dense(dense),
        "jax.experimental.sparse": lambda module: module.BCOO.fromdense(dense),
    }
    return {"x": make[library](pytest.importorskip(library)), "y": Y, "batch_size": 4}


def ragged():
    tokens = pytest.importorskip("tensorflow").RaggedTensor.from_tensor(TOKENS, LENGTHS)
    return {"x": tokens, "y": Y, "batch_size": 4}


def model_for(source, **options):
    optimizer = SGD(0.1, momentum=0.5)
    if source.startswith(("frame", "sparse")):
        inputs = keras.Input((5,), sparse=source.startswith("sparse") and BACKEND != "torch")
        model = keras.Model(inputs, keras.layers.Dense(1)(inputs))
    elif source in ("ragged", "PyDataset, padded"):
        is_ragged = source == "ragged" and BACKEND == "tensorflow"
        inputs = keras.Input((None,), dtype="int32", ragged=is_ragged)
        dense = keras.layers.Lambda(lambda x: x.to_tensor(), (None,)) if is_ragged else lambda x: x
        vectors = keras.layers.Embedding(8, 1)(dense(inputs))
        model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(vectors))
    else:
        return small_model(optimizer, **options)
    model.compile(optimizer, "mse", **options)
    return model


# The threads of JAX and TensorFlow make a fork unsafe.
FORKING = {
    "PyDataset in processes": lambda: {"x": Shuffling(workers=2, use_multiprocessing=True)},
    "DataLoader in workers": lambda: {"x": loader("sized", shuffle=True, num_workers=2)},
    "DataLoader, sharded": lambda: {"x": loader("sharded", num_workers=2)},
}
SOURCES = FORKING | {
    "arrays": lambda: {"x": X, "y": Y, "batch_size": 4},
    "arrays in short epochs": lambda: {"x": X, "y": Y, "batch_size": 3, "steps_per_epoch": 6},
    "frame of pandas": lambda: frame("pandas"),
    "frame of Polars": lambda: frame("polars"),
    "sparse of SciPy": lambda: sparse("scipy.sparse"),
    "sparse of TensorFlow": lambda: sparse("tensorflow"),
    "sparse of JAX": lambda: sparse("jax.experimental.sparse"),
    "ragged": ragged,
    "PyDataset": lambda: {"x": Shuffling()},
    "PyDataset in threads": lambda: {"x": Shuffling(workers=2)},
    "PyDataset, padded": lambda: {"x": Padded()},
    "PyDataset, shrinking": lambda: {"x": Resized(6, 6, 5, 4)},
    "PyDataset, growing": lambda: {"x": Resized(5, 5, 6)},
    "tf.data": lambda: {"x": tf_data().batch(4)},
    "tf.data, weighted": lambda: {
        "x": tf_data().batch(4).map(lambda x, y: (x, y * 0)),
        "class_weight": {0: 2},
    },
    "tf.data of unknown length": lambda: {"x": tf_data().batch(4).filter(lambda x, y: True)},
    "tf.data, endless": lambda: {"x": tf_data().batch(4).repeat(), "steps_per_epoch": 6},
    "tf.data, twice": lambda: {"x": tf_data(slice(11)).repeat(2).batch(4)},
    "tf.data in short epochs": lambda: {"x": tf_data().batch(4).take(5), "steps_per_epoch": 6},
    "tf.data, joined": lambda: {
        "x": tf_data(slice(11)).concatenate(tf_data(slice(11, 22), seed=4)).batch(4)
    },
    "tf.data, cached": lambda: {"x": tf_data().cache().shuffle(9, seed=1).batch(4)},
    "tf.data from files": lambda: {"x": interleaved_files()},
    "tf.data from shuffled files": lambda: {"x": interleaved_files(shuffle_within=True)},
    "tf.data, captured": lambda: {"x": captured()},
    "DataLoader": lambda: {"x": loader("sized", shuffle=True)},
    "DataLoader of unknown length": lambda: {"x": loader("unsized")},
    "DataLoader, overestimated": lambda: {"x": loader("overestimated")},
    "DataLoader, overestimated, in short epochs": lambda: {
        "x": loader("overestimated"),
        "steps_per_epoch": 5,
    },
    "Grain": lambda: {"x": of_grain().batch(4)},
    "Grain, endless": lambda: {"x": of_grain().repeat().batch(4), "steps_per_epoch": 6},
    "Grain's loader": lambda: {"x": grain_loader()},
    "generator": lambda: {"x": generator(), "steps_per_epoch": 6},
}
BATCHES = {
    "DataLoader, sharded": [5, 5, 5],
    "DataLoader, overestimated, in short epochs": [5, 5, 5],
    "PyDataset, shrinking": [6, 5, 4],
    "PyDataset, growing": [5, 5, 5],
}
NATIVE = {"jax": "PyDataset", "tensorflow": "tf.data", "torch": "DataLoader"}[BACKEND]
ONLY_ON_TORCH = [pytest.mark.full, pytest.mark.backend("torch")]


@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("source", "steps_per_execution"),
    [
        pytest.param(NATIVE, 1, marks=pytest.mark.stack),
        *(in_full(name, 1) for name in SOURCES if name not in (NATIVE, *FORKING)),
        *(pytest.param(name, 1, marks=ONLY_ON_TORCH) for name in FORKING),
        *(in_full(name, 4) for name in ("arrays", "tf.data of unknown length", "Grain")),
    ],
)
@pytest.mark.filterwarnings("error:Your input ran out", "ignore:Length of IterableDataset")
def test_each_kind_goes_on_at_the_next_batch(source, steps_per_execution, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # One compiled model serves all starts, as only the data's place is in question.
    model = model_for(source, steps_per_execution=steps_per_execution)
    model.optimizer.build(model.trainable_variables)
    state = model.variables + model.optimizer.variables
    initial, lengths = snapshot(state), BATCHES.get(source, [6, 6, 6])

    def script(folder, stop):
        for variable, value in zip(state, initial, strict=True):
            variable.assign(value)
        keeper = KeepCheckpoints(folder, keep_best=0)
        log = keeper.fit(model, **SOURCES[source](), epochs=3, callbacks=[stop], verbose=0)
        return [*snapshot(state), log.history["loss"]]

    stops = [2, lengths[0] - 2, 3, 4] if steps_per_execution == 1 else [1, 1, 1]
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "The data has more than the 5 batches")
        expected, batches = run_in_pieces(script, tmp_path / "unbroken", [])
        resumed, batches_in_pieces = run_in_pieces(script, tmp_path / "broken", stops)
    assert_identical(resumed, expected)
    starts = [(e, b) for e, n in enumerate(lengths) for b in range(0, n, steps_per_execution)]
    assert batches_in_pieces == batches == starts
    assert int(model.optimizer.iterations) == sum(lengths)
    has_surplus = any("more than the 5" in str(warning.message) for warning in caught)
    assert has_surplus == source.endswith(("sharded", "growing"))


@pytest.mark.full
@pytest.mark.in_turn
@pytest.mark.parametrize(
    "source",
    [
        *(name for name in SOURCES if name.startswith(("frame", "sparse", "ragged", "Grain"))),
        *("PyDataset, padded", "tf.data, twice", "tf.data from files"),
    ],
)
@pytest.mark.filterwarnings("ignore:Your input ran out")
def test_in_the_same_order_each_trains_as_under_keras(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, arguments = model_for(source), {"shuffle": False, "verbose": 0}
    model.optimizer.build(model.trainable_variables)
    state = model.variables + model.optimizer.variables
    initial = snapshot(state)
    # Keras peeks at a `tf.data` pipeline if it has to build, and that moves its shuffles on.
    model.fit(**SOURCES[source](), **arguments)

    def train(fit, **more):
        for variable, value in zip(state, initial, strict=True):
            variable.assign(value)
        return fit(**SOURCES[source](), **arguments, **more).history, snapshot(model.weights)

    arguments |= {"validation_split": 0.25} if source == "sparse of SciPy" else {}
    ours, our_weights = train(KeepCheckpoints("run", "loss").fit, model=model)
    theirs, their_weights = train(model.fit)
    assert ours.keys() == theirs.keys()
    assert_close([*ours.values(), *our_weights], [*theirs.values(), *their_weights])


@pytest.mark.once
@pytest.mark.full
def test_workers_that_are_forked_during_a_slow_callback_can_draw(tmp_path):
    program = """
        import time, talweg, keras
        from callbacks.test_data_of_runs import Shuffling, small_model
        wait = lambda batch, logs: time.sleep(0.05)
        slow = keras.callbacks.LambdaCallback(on_train_batch_begin=wait)
        model, batches = small_model("sgd"), Shuffling(workers=2, use_multiprocessing=True)
        keeper = talweg.callbacks.KeepCheckpoints("run", "loss")
        keeper.fit(model, batches, epochs=3, callbacks=[slow], verbose=0)
        print(int(model.optimizer.iterations))
    """
    with start_python(program, tmp_path) as process:
        try:
            output, errors = process.communicate(timeout=120)
        finally:
            process.kill()
    assert output == "18\n", errors


@pytest.mark.backend("jax")
def test_the_padding_of_a_sparse_array_is_no_entry():
    from jax.experimental.sparse import BCOO

    dense = np.float32([[0, 1], [0, 0], [2, 3]])
    batch = irregular_samples(BCOO.fromdense(dense, nse=5))[np.array([2, 1, 0])]
    assert batch.todense().tolist() == dense[::-1].tolist()


class OwnGenerator(InOrder):
    generator = np.random.default_rng(0)

    def __getitem__(self, index):
        return X[:4], self.generator.random((4, 1))


def unseeded_tf_data():
    import tensorflow as tf

    tf.random.set_seed(None)
    return tf_data().shuffle(3).batch(4)


def unseeded_within():
    import tensorflow as tf

    tf.random.set_seed(None)
    return tf_data().batch(11).flat_map(lambda *part: tf.data.Dataset.from_tensors(part).shuffle(3))


def noisy_tf_data():
    import tensorflow as tf

    return tf_data().map(lambda x, y: (x, y + tf.random.normal(()))).batch(4)


def noisy_grain():
    return of_grain().map(lambda pair: (pair[0], pair[1] + time.time_ns() % 999)).batch(4)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (OwnGenerator, "it gives two"),
        pytest.param(noisy_grain, "two different batches", marks=pytest.mark.once),
        *(
            pytest.param(*case, marks=pytest.mark.backend("tensorflow"))
            for case in [
                (unseeded_tf_data, "without a seed"),
                (unseeded_within, "without a seed"),
                (noisy_tf_data, "RandomStandardNormal"),
            ]
        ),
        pytest.param(
            lambda: loader("sized", num_workers=1, persistent_workers=True),
            "persistent_workers",
            marks=pytest.mark.backend("torch"),
        ),
    ],
)
@pytest.mark.stack
def test_data_that_cannot_be_reproduced_is_named_before_training(make, reason, tmp_path):
    with pytest.raises(TalwegWarning, match=reason):
        KeepCheckpoints(tmp_path).fit(small_model("sgd"), make(), callbacks=[stop := Stop()])
    assert not stop.seen


@pytest.mark.once
def test_data_that_cannot_serve_the_run_is_refused_or_warned_of(tmp_path):
    model, keeper = small_model("sgd"), KeepCheckpoints(tmp_path, "loss")
    with pytest.raises(ValueError, match=r"1 for a generator.*epochs=2"):
        keeper.fit(model, generator(), epochs=2)
    with pytest.raises(ValueError, match="has no batch"):
        keeper.fit(model, (batch for batch in ()))
    with pytest.raises(TalwegWarning, match="Validate on a fixed part"):
        keeper.fit(model, X, Y, validation_data=Shuffling(), validation_steps=2)
