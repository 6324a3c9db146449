"""`Muon.for_model`, and the warnings of a plain `Muon`."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers

import talweg
from support.arrays import assert_close, assert_identical, compiled_apply, snapshot
from support.numpy_muon import ARGUMENTS, check_steps, first_axis_in, second_axis_in, whole
from talweg import TalwegWarning
from talweg.optimizers import SGD, MovingAverage, Muon, Partition
from talweg.optimizers.copying import fresh_copy

X, Y = np.random.default_rng(0).normal(size=(2, 8, 4)).astype("float32")


@keras.saving.register_keras_serializable("test_muon")
class Stack(layers.Layer):
    def __init__(self, num_experts=None, **arguments):
        super().__init__(**arguments)
        self.num_experts = num_experts

    def build(self, shape):
        self.stack = self.add_weight(shape=(3, shape[-1], 5), name="stack")

    def call(self, x):
        return keras.ops.einsum("bi,eio->bo", x, self.stack)


@keras.saving.register_keras_serializable("test_muon")
class Subclassed(keras.Model):
    """Its layers get new names each time, and all its kernels have one shape."""

    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.inner = [layers.Dense(4, use_bias=False) for _ in range(3)]

    def call(self, x):
        for layer in self.inner:
            x = layer(x)
        return x


class Block(layers.Layer):
    def __init__(self, *widths):
        super().__init__()
        self.inner = [layers.Dense(width, name=f"inner_{n}") for n, width in enumerate(widths)]

    call = Subclassed.call


def chain(shape, *given, name=None):
    return keras.Sequential([keras.Input(shape), *given], name=name)


def dense(name, units=4):
    return layers.Dense(units, name=name)


def with_muon(optimizer, model):
    """The names of the layers that have a kernel with Muon."""
    return [w.path.split("/")[-2] for w in model.weights if optimizer.matrix_shape(w)]


def with_lora(layer, shape):
    layer.build((None, *shape))
    layer.enable_lora(2)
    return layer


def by_channel(kernel):
    return [whole(kernel[..., channel, :])[0] for channel in range(kernel.shape[-2])]


def two_groups(kernel):
    return np.split(whole(kernel)[0], 2, axis=1)


def gemma_query():
    return layers.EinsumDense("bd,ndh->bnh", (3, 2))


# The layer, its input's shape, and how to cut each of its trainable weights.
KERNELS = {
    "heads first": (gemma_query, (5,), [second_axis_in]),
    "groups": (lambda: layers.Conv1D(6, 2, groups=2), (3, 4), [two_groups, None]),
    "experts": (lambda: Stack(num_experts=3), (4,), [list]),
    "ellipsis": (
        lambda: layers.EinsumDense("...d,dnh->...nh", (3, 2), bias_axes="nh"),
        (5,),
        [first_axis_in, None],
    ),
    "one head": (lambda: layers.EinsumDense("bd,ndh->bnh", (1, 3)), (5,), [second_axis_in]),
    "stacked in the middle": (
        lambda: layers.EinsumDense("bei,oei->beo", (2, 3)),
        (2, 5),
        [lambda kernel: [kernel[:, 0], kernel[:, 1]]],
    ),
    "a scale": (lambda: layers.EinsumDense("bnd,nd->bnd", (2, 3)), (2, 3), [None]),
    "transposed": (lambda: layers.Conv2DTranspose(3, 2), (2, 2, 4), [whole, None]),
    "depthwise": (lambda: layers.DepthwiseConv2D(2), (3, 3, 4), [None, None]),
    "multiplied": (
        lambda: layers.DepthwiseConv1D(3, depth_multiplier=2),
        (3, 4),
        [by_channel, None],
    ),
    "separable": (
        lambda: layers.SeparableConv2D(5, 2, depth_multiplier=2),
        (3, 3, 3),
        [by_channel, whole, None],
    ),
    "recurrent": (lambda: layers.GRU(2), (3, 4), [whole, whole, None]),
    "convolutional cell": (lambda: layers.ConvLSTM1D(2, 2), (2, 3, 4), [whole, whole, None]),
    "lora": (lambda: with_lora(gemma_query(), (5,)), (5,), [second_axis_in, whole]),
    "norm of two axes": (lambda: layers.LayerNormalization((1, 2)), (2, 3), [None, None]),
    "embedding": (lambda: with_lora(layers.Embedding(5, 3), (2,)), (2,), [None, None]),
}


@pytest.mark.parametrize(
    "kind",
    [*list(KERNELS)[:3], *(pytest.param(k, marks=pytest.mark.full) for k in list(KERNELS)[3:])],
)
@pytest.mark.in_turn
def test_each_kernel_is_cut_as_its_layer_uses_it(kind):
    make, shape, cuts = KERNELS[kind]
    model = chain(shape, layer := make(), layers.Flatten(), layers.Dense(2))
    check_steps(Muon.for_model(model, **ARGUMENTS), layer.trainable_weights, cuts)


@pytest.mark.full
@pytest.mark.parametrize("jit_compile", ["auto", False])
def test_compiled_steps_on_equal_shapes_with_different_axes(jit_compile):
    other = layers.EinsumDense("bnd,ndh->bh", (2,))
    model = chain((5,), gemma_query(), layers.Flatten(), layers.Dense(15, use_bias=False))
    for layer in (layers.Reshape((3, 5)), other, layers.Dense(2)):
        model.add(layer)
    optimizer = Muon.for_model(model, jit_compile=jit_compile, **ARGUMENTS)
    optimizer.build(model.weights)
    cuts = [second_axis_in, whole, whole, None, None]
    check_steps(optimizer, model.weights, cuts, compiled_apply(optimizer, model.weights))


def two_heads(x):
    hidden = dense("hidden")(x)
    return [hidden, dense("a")(hidden), layers.Softmax()(dense("b")(hidden) * 2)]


def nested(x):
    inputs = keras.Input((4,))
    inner = keras.Model(inputs, [dense("hidden")(inputs), dense("head")(inputs)])
    features, logits = inner(dense("first")(x))
    return [dense("other")(features), logits]


def over_time(x):
    x = layers.LSTM(3, return_sequences=True)(layers.RepeatVector(2)(x))
    return layers.TimeDistributed(dense("head"))(x)


GRAPHS = {
    "two heads": (two_heads, ["hidden"]),
    "nested": (nested, ["first", "hidden"]),
    "wide and deep": (lambda x: dense("wide")(x) + dense("deep")(dense("hidden")(x)), ["hidden"]),
    "through a model": (lambda x: chain((4,), layers.ReLU())(dense("head")(x)), []),
    "one output": (lambda x: dense("head", 1)(dense("head_like")(x)), ["head_like"]),
    "features": (lambda x: layers.BatchNormalization()(dense("last")(x)), ["last"]),
    "over time": (over_time, ["lstm_cell"] * 2),
    "ends in a cell": (lambda x: layers.GRU(3)(layers.RepeatVector(2)(x)), ["gru_cell"] * 2),
    "ends in a block": (lambda x: Block(8, 4)(x), ["inner_0", "inner_1"]),
    "ends in a head of two layers": (lambda x: Block(8, 3)(x), ["inner_0"]),
}


@pytest.mark.once
@pytest.mark.parametrize("kind", GRAPHS)
def test_heads_are_found_in_the_graph(kind):
    function, expected = GRAPHS[kind]
    model = keras.Model(inputs := keras.Input((4,)), function(inputs))
    assert with_muon(Muon.for_model(model), model) == expected


@pytest.mark.once
def test_names_do_not_count_but_exclusions_do():
    model = chain((4,), dense("embedding"), dense("b"), dense("c"), name="embedding_tower")
    assert with_muon(Muon.for_model(model), model) == ["embedding", "b"]
    optimizer = Muon.for_model(model, exclude_layers=["/b/"])
    assert with_muon(optimizer, model) == ["embedding"]
    algorithms = [optimizer._algorithm_of(optimizer.traits(w)) for w in model.weights[:2]]
    assert [name for name, _ in algorithms] == ["Muon", "AdamW"]


@pytest.mark.once
def test_a_hidden_order_of_calls_warns_unless_the_head_is_given():
    (model := Subclassed())(X)
    names = [layer.name for layer in model.inner]
    with pytest.warns(TalwegWarning, match=f"takes '{names[2]}' for the output head"):
        assert with_muon(Muon.for_model(model), model) == names[:2]
    assert with_muon(Muon.for_model(model, exclude_layers=[names[0] + "/"]), model) == names[1:]
    assert with_muon(Muon.for_model(model, exclude_layers=[]), model) == names
    model = chain((4,), Block(3, 3))
    with pytest.warns(TalwegWarning, match="takes 'inner_1' for the output head"):
        assert with_muon(Muon.for_model(model), model) == ["inner_0"]


@pytest.mark.once
def test_weights_that_no_layer_explains_go_to_adamw_with_a_warning():
    model = chain((4,), Stack(name="custom"), dense("head"))
    with pytest.warns(TalwegWarning, match="custom/stack' to AdamW"):
        assert with_muon(Muon.for_model(model), model) == []
    Muon.for_model(model, exclude_layers=["stack"])
    backbone = chain((4,), dense("a"), layers.LayerNormalization())
    optimizer, model = Muon.for_model(backbone), chain((4,), backbone, dense("new"))
    with pytest.warns(TalwegWarning, match="new/kernel' to AdamW, as it does not find"):
        optimizer.build(model.weights)
    assert with_muon(optimizer, model) == ["a"]


@pytest.mark.once
def test_bad_models_are_refused():
    with pytest.raises(ValueError, match=r"must be built.*'empty'"):
        Muon.for_model(keras.Sequential([dense("a")], name="empty"))
    with pytest.raises(ValueError, match=r"a Keras model.*model=0\.01"):
        Muon.for_model(0.01)


def gemma_like():
    return chain((4,), gemma_query(), layers.Flatten(), dense("b", 6), dense("c", 6), dense("head"))


@pytest.mark.once
def test_layers_are_unfrozen_or_given_lora_afterwards():
    model = gemma_like()
    model.trainable = False
    optimizer = Muon.for_model(model, **ARGUMENTS)
    model.trainable = True
    model.layers[0].enable_lora(2)
    model.layers[-1].enable_lora(2)
    cuts = [second_axis_in, whole, whole, None, whole, None, None, None, None]
    check_steps(optimizer, model.trainable_weights, cuts)


def in_partition(muon):
    return MovingAverage(Partition({"(^|/)b/|bias": SGD(0.01)}, default=muon), 0.5)


def train(model):
    model.fit(X, Y, 4, shuffle=False, verbose=0)
    return snapshot(model.weights)


@pytest.mark.in_turn
@pytest.mark.parametrize(
    ("wrap", "is_trained"),
    [
        pytest.param(in_partition, True, marks=pytest.mark.full("tensorflow", "jax")),
        pytest.param(in_partition, False, marks=pytest.mark.full),
        pytest.param(lambda muon: muon, False, marks=pytest.mark.full),
    ],
)
def test_a_loaded_model_goes_on_alike(wrap, is_trained, tmp_path):
    model = gemma_like()
    model.compile(wrap(Muon.for_model(model, **ARGUMENTS)), "mse")
    if is_trained:
        train(model)
    model.save(tmp_path / "model.keras")
    assert_identical(train(keras.saving.load_model(tmp_path / "model.keras")), train(model))


@pytest.mark.once
@pytest.mark.parametrize("frozen", [None, "before", "after"])
def test_the_routing_is_kept_where_paths_differ(frozen):
    (model := Subclassed())(X)
    with pytest.warns(TalwegWarning, match="output head"):
        model.compile(Muon.for_model(model), "mse")
    model.inner[0].trainable = frozen != "before"
    model.optimizer.build(model.trainable_weights)
    model.inner[0].trainable = not frozen
    (other := Subclassed())(X)
    other.inner[0].trainable = not frozen
    for copy in (
        Muon.from_config(model.optimizer.get_config()),
        pickle.loads(pickle.dumps(model.optimizer)),
    ):
        copy.build(other.trainable_weights)
        assert list(map(copy.matrix_shape, other.weights[1:])) == [(4, 4), None]


@pytest.mark.once
def test_a_fresh_copy_of_a_part_knows_variables_whose_paths_repeat():
    first, last = (chain((4,), dense("same"), name=name) for name in "ab")
    model = chain((4,), first, last)
    for weight in model.weights:
        weight._path = weight.name
    partition = Partition({"bias": SGD(0.1)}, default=Muon.for_model(model, **ARGUMENTS))
    copy = fresh_copy(partition, model.weights, ARGUMENTS["learning_rate"])
    copy.build(model.weights)
    check_steps(copy, model.weights[::2], [whole, None])


@pytest.mark.full
def test_a_resumed_run_equals_an_unbroken_one_after_a_range_test(tmp_path):
    def run(folder, epochs):
        keras.utils.set_random_seed(0)
        model = gemma_like()
        model.compile(in_partition(Muon.for_model(model)), "mse")
        if epochs == 1:
            talweg.find_learning_rate(model, (X, Y), 1e-3, 1.0, 12, verbose=0)
        keeper = talweg.callbacks.KeepCheckpoints(tmp_path / folder, "loss")
        keeper.fit(model, X, Y, batch_size=4, epochs=epochs, verbose=0)
        return snapshot(model.weights)

    run("broken", 1)
    assert_close(run("broken", 2), run("unbroken", 2))


def attention(query_equation, query_shape):
    class Attention(layers.Layer):
        def __init__(self):
            super().__init__()
            self.query = layers.EinsumDense(query_equation, query_shape, name="query")
            self.merge = layers.EinsumDense("bnh,nhd->bd", (4,), name="attention_output")

        def call(self, x):
            return self.merge(self.query(x))

    return Attention()


DOUBTS = {
    "query/kernel": lambda: chain((4,), attention("bd,ndh->bnh", (2, 3))),
    "fused/kernel": lambda: chain(
        (4,), layers.EinsumDense("bd,dnh->bnh", (2, 3), bias_axes="nh", name="fused")
    ),
    "experts/stack": lambda: chain((4,), Stack(3, name="experts")),
    "embedding_tower/a/kernel": lambda: keras.Sequential([dense("a")], name="embedding_tower"),
}


@pytest.mark.once
@pytest.mark.parametrize("path", DOUBTS)
def test_a_plain_muon_warns_once_where_it_doubts(path):
    (model := DOUBTS[path]())(X)
    with pytest.warns(TalwegWarning, match=rf"wrong about '[^']*{path}'\. .*for_model") as given:
        Muon().build(model.weights)
    assert len(given) == 1
    Muon(exclude_layers=[path]).build(model.weights)


@pytest.mark.once
def test_a_plain_muon_is_sure_of_ordinary_layers():
    x = layers.Embedding(9, 4, name="table")(ids := keras.Input((12,), dtype="int32"))
    x = layers.Conv1D(4, 7, name="query_filter")(layers.SeparableConv1D(2, 3)(x))
    x = layers.MultiHeadAttention(8, 2)(x, x) + layers.GroupQueryAttention(2, 4, 2)(x, x)
    model = keras.Model(ids, dense("embedding")(layers.LSTM(2)(layers.PReLU()(x))))
    (optimizer := Muon()).build(model.weights)
    assert len(with_muon(optimizer, model)) == 12
    assert "routing" not in optimizer.get_config()


@pytest.mark.once
def test_only_a_true_norm_hides_a_head():
    class NormalParameters(layers.Layer):
        def call(self, x):
            return x

    model = keras.Sequential(
        [keras.Input((3,)), layers.Dense(4), layers.Dense(2), NormalParameters()]
    )
    optimizer = Muon.for_model(model)
    assert [optimizer.matrix_shape(weight) for weight in model.weights[::2]] == [(3, 4), None]


@pytest.mark.once
def test_another_model_s_table_is_not_taken_for_a_kernel_of_its_shape():
    ours = keras.Sequential(
        [keras.Input((4,)), layers.Dense(4, use_bias=False), layers.Dense(1, use_bias=False)]
    )
    table = keras.Variable(np.ones((4, 4), "float32"), name="embeddings")
    optimizer = Muon.for_model(ours)
    with pytest.warns(TalwegWarning, match="embeddings"):
        optimizer.build([table, keras.Variable(np.ones((4, 1), "float32"), name="kernel")])
    assert optimizer.matrix_shape(table) is None


@pytest.mark.once
def test_from_a_config():
    model = keras.Sequential([keras.Input((3,)), layers.Dense(4), layers.Dense(2)])
    block = {"type": "muon", "muon": {"for_model": True}}
    factory = talweg.config.load({"optimizer": block, "learning_rate": {"type": "constant"}})
    optimizer = factory.build_optimizer(model=model)
    assert [optimizer.matrix_shape(weight) for weight in model.weights[::2]] == [(3, 4), None]
    with pytest.raises(talweg.config.ConfigError, match=r"for_model.*model=model"):
        factory.build_optimizer()
