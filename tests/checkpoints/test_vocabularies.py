"""No load hands one token's row to another. Each token's output shows whose row it has."""

import keras
import numpy as np
import pytest
from keras import layers

import talweg
from support.arrays import assert_close, assert_identical, snapshot, to_numpy
from talweg.callbacks import KeepCheckpoints
from talweg.checkpoints import ModelSaver, capturing, load_trained
from talweg.optimizers import Adam

OLD, NEW = [10, 20, 30, 40], [40, 50, 10, 30]
SHARED = np.array([[10], [30], [40], [99]])  # the last is unknown to both
FORMATS = {"keras": {}, "weights": {"save_format": "weights"}, "deltas": {"incremental": True}}
MOVED = r"'ids' gave the token 10 row 1, and now gives it row 3"


def integers(tokens, name="ids", **options):
    """As if it had been adapted: the tokens are not in its config."""
    lookup = layers.IntegerLookup(name=name, **options)
    if tokens:
        lookup.set_vocabulary(tokens)
    return lookup


def table(rows=5, name="table"):
    return layers.Embedding(rows, 2, name=name)


def chain(*stack, dtype="int32"):
    return keras.Sequential([keras.Input((1,), dtype=dtype), *stack], name="model")


def randomized(model):
    generator = np.random.default_rng(0)
    model.set_weights([generator.uniform(0.1, 1, weight.shape) for weight in model.weights])
    return model


def saved(model, folder, **options):
    saver = ModelSaver(folder, **options)
    return saver, saver.save_latest(randomized(model), 1)


def assert_same_outputs(new, old, inputs=SHARED):
    assert_close([new(inputs)], [old(inputs)])


def save_as_release_0_2(model, folder, monkeypatch, **options):
    with monkeypatch.context() as patched:
        patched.setattr(capturing, "lookup_layers", lambda model: [])
        return saved(model, folder, **options)


@pytest.mark.once
@pytest.mark.parametrize("options", FORMATS.values(), ids=FORMATS)
def test_other_ids_are_refused_by_all_but_a_warm_start(options, tmp_path):
    old, new = (chain(integers(tokens), table()) for tokens in (OLD, NEW))
    saver, _ = saved(old, tmp_path, **options)
    candidate, before = saver.save_latest(old, 2), snapshot(new.weights)
    saver.export(candidate, file := tmp_path / "a.trained.h5", trained_only=True)
    loads = [saver.resume, lambda model: saver.restore(model, candidate)]
    loads += [lambda model: saver.average(model, [candidate]), lambda m: load_trained(m, file)]
    for load in loads:
        with pytest.raises(ValueError, match=f"{MOVED}.*`warm_start`"):
            load(new)
        assert_identical(new.weights, before)
        load(unadapted := chain(integers([]), table()))
        assert_same_outputs(unadapted, old)
    assert saver.warm_start(new, candidate).moved == {"model/table/embeddings": 4}
    assert_same_outputs(new, old)
    assert_identical([new(np.array([[50]]))[0, 0]], [before[0][2]])


@pytest.mark.backend("tensorflow")
@pytest.mark.full
def test_a_run_on_text_resumes_only_with_its_vocabulary(tmp_path):
    def new_model(text):
        words = layers.TextVectorization(6, output_sequence_length=1, name="words")
        if text:
            words.adapt([text])
        model = chain(words, table(6), dtype="string")
        model.compile(Adam(0.1, jit_compile=False), "mse")
        return model

    def train(model, epochs):
        keeper = KeepCheckpoints(tmp_path, "loss")
        keeper.fit(model, x, np.ones((2, 1, 2)), epochs=epochs, verbose=0)
        return keeper.saver

    x = np.array([["cat"], ["dög"]], object)
    saver, other = train(old := new_model("cat cat dög"), 1), new_model("dög dög eel eel eel cat")
    with pytest.raises(
        ValueError, match="'words' gave the token 'cat' row 2, and now gives it row 4"
    ):
        train(other, 2)
    saver.warm_start(other, saver.latest()[0])
    text = keras.ops.convert_to_tensor(x, "string")
    saver.resume(unadapted := new_model(""))
    for model in (other, unadapted):
        assert_identical([model(text)], [old(text)])


@pytest.mark.once
def test_any_bytes_are_tokens(tmp_path):
    def new_model(tokens):
        lookup = layers.StringLookup()
        if tokens:
            lookup.adapt(tokens)
        return Shop(lookup), lookup

    tokens = [b"\xff", b"a\nb", b'"']
    (old, theirs), (new, ours) = new_model(tokens), new_model([])
    saved(old, tmp_path, save_format="weights")[0].resume(new)
    assert_identical([ours(tokens)], [theirs(tokens)])


@pytest.mark.once
def test_tokens_that_were_only_added_take_spare_rows(tmp_path):
    old, new = chain(integers(OLD), table(8)), chain(integers([*OLD, 50]), table(8))
    saved(old, tmp_path)[0].resume(new)
    assert_same_outputs(new, old)


@pytest.mark.once
@pytest.mark.full
def test_a_vocabulary_is_read_once_and_stays_out_of_deltas(tmp_path, monkeypatch):
    lookup = integers(list(range(20_000)))
    model, reads, export = chain(lookup, table(20_001)), [], lookup.lookup_table.export
    monkeypatch.setattr(lookup.lookup_table, "export", lambda: reads.append(1) or export())
    saver, _ = saved(model, tmp_path, incremental=True)
    reads.clear()
    with open(saver.save_latest(model, 2).path, "rb") as delta:
        assert (reads, b"19998" in delta.read()) == ([], False)
    saver.export(saver.latest()[0], tmp_path / "a.keras")
    assert_same_outputs(keras.saving.load_model(tmp_path / "a.keras"), model)
    lookup.set_vocabulary(list(range(20_000))[::-1])
    with pytest.raises(ValueError, match="gave the token 0 row 1, and now gives it row 20000"):
        saver.resume(model)
    assert saver.restore(model, saver.save_latest(model, 3)) == 3


@pytest.mark.in_turn
@pytest.mark.full
def test_state_follows_the_tokens_and_training_goes_on_alike(tmp_path):
    def step(model):
        ids = keras.ops.convert_to_numpy(model.layers[0](SHARED[:3]))[:, 0]
        model.optimizer.apply([talweg.Rows(ids, [[1.0, 2], [3, 4], [5, 6]])], model.weights)

    old, new = chain(integers(OLD), table()), chain(integers([60, *NEW]), table(9))
    for model in (old, new):
        inner = talweg.optimizers.LazyAdam(0.1, catch_up=True, jit_compile=False)
        model.compile(talweg.optimizers.MovingAverage(inner, 0.5, jit_compile=False), "mse")
    step(old)
    saver = ModelSaver(tmp_path)
    saver.warm_start(new, saver.save_latest(old, 1))
    for model in (old, new):
        step(model)
        model.optimizer.swap_weights()
    assert_same_outputs(new, old)


@pytest.mark.once
@pytest.mark.full
def test_factored_state_is_not_handed_to_other_tokens(tmp_path):
    old, new = (chain(integers(tokens), table()) for tokens in (OLD, NEW))
    for model in (old, new):
        model.compile("adafactor", "mse")
    old.optimizer.apply([keras.ops.ones((5, 2))], old.weights)
    saver, candidate = saved(old, tmp_path)
    saver.warm_start(new, candidate)
    [by_row] = [each for each in new.optimizer.variables if each.shape == (5,)]
    assert (int(new.optimizer.iterations), by_row.numpy().any()) == (1, False)


@pytest.mark.once
@pytest.mark.parametrize(
    ("make", "values", "change", "rows"),
    [
        (lambda x: layers.Hashing(5, salt=x), (None, 7), r"salt=None, and now has \[7, 7\]", 0),
        (layers.Hashing, (4, 5), "had num_bins=4, and now has 5", 0),
        (lambda x: integers(x) if x else layers.Hashing(5), ([], OLD), "by hash, and now", 0),
        (layers.Discretization, ([1.0], [2.0]), r"bin \(-inf, 1.0\)", 0),
        (layers.Discretization, ([9.0], [1.0, 9.0]), "gives it none", 1),
        (lambda x: integers(OLD[:3], mask_token=x), (None, 0), "now gives it row 2", 4),
        (lambda x: integers([10], num_oov_indices=x), (2, 3), "now gives it row 3", 1),
    ],
)
@pytest.mark.full
def test_whatever_decides_the_row_counts(make, values, change, rows, tmp_path):
    first, second = map(make, values)
    old, new = (chain(each, table(), layers.Dense(1, name="head")) for each in (first, second))
    first.name = second.name = "ids"
    (saver, candidate), before = saved(old, tmp_path, save_format="weights"), new.get_weights()[0]
    with pytest.raises(ValueError, match=change):
        saver.resume(new)
    report = saver.warm_start(new, candidate)
    assert (new.get_weights()[0] != before).all(axis=1).sum() == rows
    if rows:
        assert_same_outputs(new, old, np.array([[10]]))
    else:
        assert list(report.left) == ["model/table/embeddings"]
        assert "the layer 'ids'" in report.left["model/table/embeddings"]


@pytest.mark.once
def test_lookups_are_known_by_the_tables_that_they_fed(tmp_path):
    def new_model(**features):
        ids, found = keras.Input((1,), dtype="int32"), {}
        for name, tokens in features.items():
            tower = keras.Sequential([layers.Flatten(), table(name=f"{name}_table")], name=name)
            found[name] = tower(keras.ops.cast(integers(tokens, name=None)(ids), "int32"))
        return keras.Model(ids, found)

    old, new = new_model(users=OLD), new_model(items=OLD[::-1], users=NEW)
    saver, candidate = saved(old, tmp_path)
    saver.warm_start(new, candidate)
    assert_close([new(SHARED)["users"]], [old(SHARED)["users"]])


def on_features(tokens, bins=3, crosses=None):
    space = keras.utils.FeatureSpace
    features = {
        "a": space.integer_categorical(),
        "b": space.float(),
        "c": space.integer_hashed(bins),
    }
    features = space(features, crosses=crosses, crossing_dim=2)
    features.adapt({name: np.array(tokens) for name in "abc"}, verbose=0)
    normalized = layers.BatchNormalization(name="norm")(features.get_encoded_features())
    return keras.Model(features.get_inputs(), layers.Dense(2, name="head")(normalized))


@pytest.mark.backend("tensorflow")
@pytest.mark.full
def test_the_columns_of_a_feature_space_follow_their_tokens(tmp_path, monkeypatch):
    old, inputs = on_features(OLD), {name: keras.ops.array(SHARED) for name in "abc"}
    for number, save in enumerate([saved, lambda *x: save_as_release_0_2(*x, monkeypatch)]):
        (saver, candidate), new = save(old, tmp_path / str(number)), on_features([*NEW, 20, 10])
        saver.warm_start(new, candidate)
        assert_same_outputs(new, old, inputs)
    saver, candidate = saved(on_features(OLD, crosses=[("a", "c")]), tmp_path)
    report = saver.warm_start(on_features(NEW, crosses=[("a", "c")]), candidate)
    assert report.moved["head/kernel"] == 4 + 1 + 3
    assert "some of its rows, as 'a_X_c' is given other ids" in report.left["head/kernel"]


@pytest.mark.once
@pytest.mark.parametrize("tokens", [NEW, [60, *NEW]])
@pytest.mark.full
def test_one_hot_inputs_move_a_square_kernel_s_rows(tokens, tmp_path):
    def new_model(tokens):
        encoded = integers(tokens, output_mode="one_hot")
        return chain(encoded, layers.Dense(5, name="first"), layers.Dense(1))

    old = new_model(OLD)
    saver, candidate = saved(old, tmp_path)
    pair = [-1, *OLD], [-1, *tokens]
    for vocabularies in (None, {"first": pair}):
        saver.warm_start(new := new_model(tokens), candidate, vocabularies)
        assert_same_outputs(new, old)


class Shop(keras.Model):
    """No graph shows which table the lookup feeds."""

    def __init__(self, lookup):
        super().__init__(name="shop")
        self.lookup, self.items, self.places = lookup, table(6, "items"), table(9, "places")
        for each in (self.items, self.places):
            each.build((1,))
        self.built = True

    def call(self, ids):
        return self.items(self.lookup(ids)) + self.places(keras.ops.zeros_like(ids))


@pytest.mark.once
def test_without_a_graph_the_tables_must_be_named(tmp_path):
    old = Shop(integers(OLD))
    saver, candidate = saved(old, tmp_path, save_format="weights")
    for unsettled in (None, {"places": None}):
        with pytest.raises(ValueError, match=f"{MOVED}.*'items'.*`vocabularies="):
            saver.warm_start(Shop(integers(NEW)), candidate, unsettled)
    for entry in (None, ([-1, *OLD, "spare"], [-1, *NEW, "spare"])):
        new = Shop(integers(NEW))
        saver.warm_start(new, candidate, {"items": entry or new.lookup})
        assert_same_outputs(new, old)
    saver.warm_start(new, candidate, {"items": None, "places": None})
    assert_identical(new.weights, old.weights)


@pytest.mark.once
def test_a_tower_with_a_graph_needs_no_naming(tmp_path):
    class Towers(keras.Model):
        def __init__(self, tokens):
            super().__init__()
            self.tower, self.other, self.built = chain(integers(tokens), table()), table(7), True
            self.other.build((1,))

    old, new = Towers(OLD), Towers(NEW)
    saver, candidate = saved(old, tmp_path, save_format="weights")
    saver.warm_start(new, candidate)
    assert_same_outputs(new.tower, old.tower)


@pytest.mark.once
@pytest.mark.full
def test_ids_that_are_changed_on_their_way_or_that_disagree_are_refused(tmp_path):
    def shifted(tokens):
        ids = keras.Input((1,), dtype="int32")
        return keras.Model(ids, table(6)(integers(tokens)(ids) + 1))

    def shared(tokens):
        ids, rows = keras.Input((1,), dtype="int32"), table()
        return keras.Model(ids, rows(integers(tokens)(ids)) + rows(integers(OLD, "other")(ids)))

    for new_model, message in [(shifted, r"which of \['table'\]"), (shared, "do not agree")]:
        saver, candidate = saved(new_model(OLD), tmp_path / new_model.__name__)
        with pytest.raises(ValueError, match=f"{message}.*`vocabularies="):
            saver.warm_start(new_model(NEW), candidate)


@pytest.mark.once
@pytest.mark.full
def test_an_output_layer_with_a_logit_for_each_token_is_pointed_out(tmp_path):
    old, new = (chain(integers(t), table(), layers.Dense(5, name="logits")) for t in (OLD, NEW))
    saver, candidate = saved(old, tmp_path)
    with pytest.warns(talweg.TalwegWarning, match=rf"\['logits'\] are loaded as they are.*{MOVED}"):
        saver.warm_start(new, candidate)
    saver.warm_start(new, candidate, {"logits": new.layers[0]})
    assert_close(
        [to_numpy(new(SHARED))[..., [0, 3, 4, 1]]], [to_numpy(old(SHARED))[..., [0, 1, 3, 4]]]
    )


@pytest.mark.once
def test_a_square_kernel_moves_by_its_role_or_by_the_given_axis(tmp_path):
    def new_model():
        stack = [layers.Dense(4, name="hidden"), layers.Dense(4, name="logits")]
        return keras.Sequential([keras.Input((4,)), *stack])

    old, x, order = new_model(), np.arange(8.0).reshape(2, 4), [3, 0, 1, 2]
    (saver, candidate), pair = saved(old, tmp_path), (list("abcd"), list("dabc"))
    saver.warm_start(new := new_model(), candidate, {"logits": pair})
    assert_close([new(x)], [to_numpy(old(x))[:, order]])
    with pytest.raises(ValueError, match=r"could lie along any of the axes \[0, 1\]"):
        saver.warm_start(new, candidate, {"hidden": pair})
    saver.warm_start(new, candidate, {"hidden": (*pair, 0)})
    assert_close([new(x[:, order])], [old(x)])


@pytest.mark.once
@pytest.mark.parametrize("is_in_config", [False, True])
def test_an_older_keras_file_tells_its_vocabulary(is_in_config, tmp_path, monkeypatch):
    def new_model(tokens):
        lookup = integers([], vocabulary=[-1, *tokens]) if is_in_config else integers(tokens)
        return chain(lookup, table())

    old, new = new_model(OLD), new_model(NEW)
    saver, candidate = save_as_release_0_2(old, tmp_path, monkeypatch)
    assert saver.resume(new_model(OLD)) == 1
    with pytest.raises(ValueError, match=MOVED):
        saver.resume(new)
    saver.warm_start(new, candidate)
    assert_same_outputs(new, old)


@pytest.mark.once
def test_an_older_file_of_weights_cannot_be_checked(tmp_path, monkeypatch):
    model = chain(lookup := integers(OLD), table())
    saver, candidate = save_as_release_0_2(model, tmp_path, monkeypatch, save_format="weights")
    with pytest.warns(talweg.TalwegWarning, match=r"does not hold the vocabulary of \['ids'\]"):
        assert saver.resume(model) == 1
    with pytest.raises(ValueError, match="does not hold the vocabulary of 'ids'"):
        saver.warm_start(model, candidate, {"table": lookup})


@pytest.mark.once
@pytest.mark.full
def test_the_frequencies_of_a_sampled_softmax_stay_the_new_ones(tmp_path):
    def new_model(tokens, frequencies):
        ids, rows = keras.Input((), dtype="int32"), table()
        softmax, found = talweg.layers.SampledSoftmax(rows, 2, frequencies), integers(tokens)(ids)
        return keras.Model(ids, softmax(rows(found), found))

    saver, new = ModelSaver(tmp_path), new_model(NEW, [1, 5, 4, 3, 2])
    candidate, before = saver.save_latest(new_model(OLD, [1, 2, 3, 4, 5]), 1), snapshot(new.weights)
    assert list(saver.warm_start(new, candidate).moved.values()) == [4]
    assert_identical(new.weights[1:], before[1:])


class Retrieving(keras.Model):
    def __init__(self, rows, retrieves=True):
        super().__init__()
        self.items, self.built = table(rows, "items"), True
        self.items.build((1,))
        if retrieves:
            import keras_rs  # which the stacks lack

            self.retrieval = keras_rs.layers.BruteForceRetrieval(k=1, name="retrieval")
            self.retrieval.candidate_embeddings = self.items.embeddings
        self.compile(Adam(0.1, jit_compile=False))


@pytest.mark.once
@pytest.mark.parametrize("retrieves", [(True, True), (True, False), (False, True)])
def test_a_shared_table_is_moved_with_its_state_and_nothing_is_unused(retrieves, tmp_path):
    old, new = Retrieving(3, retrieves[0]), Retrieving(5, retrieves[1])
    old.optimizer.apply([keras.ops.ones((3, 2))], old.weights)
    saver, candidate = saved(old, tmp_path, save_format="weights")
    report = saver.warm_start(new, candidate)
    assert (report.moved, report.unused, report.left) == ({"items/embeddings": 3}, [], {})
    theirs, ours = (snapshot([*m.weights, *m.optimizer.variables[2:]]) for m in (old, new))
    assert_identical([each[:3] for each in ours], theirs)
