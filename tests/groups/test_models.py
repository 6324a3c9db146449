"""Groups that are read from a model, and their summary."""

import keras
import numpy as np
import pytest
from keras import layers

import talweg
from support.models import data, fit, small_model
from talweg.config import ConfigError
from talweg.groups import Group, layer_decay, no_decay, summary
from talweg.optimizers import SGD, Adagrad, AdamW, EpochClock, LossScaleOptimizer, Partition
from talweg.schedules import LinearWarmup, OneCycle, WarmupCosine


def scales(model, groups, kind="rate_scale"):
    """By the last two parts of each path."""
    optimizer = SGD(groups=groups)
    optimizer.build(model.trainable_weights)
    rate, decay = map(keras.ops.convert_to_numpy, optimizer._stage.groups.of_sets())
    values = rate if kind == "rate_scale" else decay
    return {
        "/".join(p.variable.path.split("/")[-2:]): float(values[p.set])
        for p in optimizer._parameters
    }


class MyRMSNorm(layers.Layer):
    def build(self, shape):
        self.weight = self.add_weight(shape[1:], name="weight")
        self.projection = layers.Dense(1, name="projection")
        self.projection.build(shape)

    def call(self, x):
        return x * self.weight


class NormalGate(layers.Layer):
    def build(self, shape):
        self.gamma = self.add_weight(shape[-1:], name="gamma")

    def call(self, x):
        return x * self.gamma


@pytest.mark.once
def test_no_decay_goes_by_what_a_layer_is():
    x = inputs = keras.Input((2, 4))
    x = layers.MultiHeadAttention(2, 2)(x, x)
    x = layers.SpectralNormalization(layers.Dense(4, name="spectral"))(x)
    for layer in (
        MyRMSNorm(name="own"),
        NormalGate(name="gate"),
        layers.GroupNormalization(2, name="group"),
    ):
        x = layer(x)
    model = keras.Model(inputs, x)
    spared = {k for k, v in scales(model, [no_decay(model)], "decay_scale").items() if not v}
    biases = ("query", "key", "value", "attention_output", "spectral", "projection")
    assert spared == {"own/weight", "group/gamma", "group/beta", *(f"{b}/bias" for b in biases)}


@pytest.mark.backend("torch")
def test_no_decay_looks_into_torch_modules():
    import torch

    layer = layers.TorchModuleWrapper(
        torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.LayerNorm(3))
    )
    optimizer = SGD(1.0, weight_decay=1.0, groups=[no_decay(layer)])
    optimizer.apply([torch.zeros(w.shape) for w in layer.weights], layer.weights)
    assert [bool(w.value.any()) for w in layer.weights] == [False, True, True, False]  # beta is 0


@pytest.mark.full
@pytest.mark.once
def test_a_resnet_gets_timms_scales():
    """timm has the stem, then each of the 16 blocks, and then the head."""
    model = keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classes=2)
    found = scales(model, layer_decay(model, 0.5))
    stages = {2: 3, 3: 4, 4: 6, 5: 3}
    blocks = [f"conv{stage}_block{i + 1}_" for stage, count in stages.items() for i in range(count)]
    for depth, prefix in enumerate(["predictions", *blocks[::-1], "conv1_"]):
        assert {scale for path, scale in found.items() if path.startswith(prefix)} == {0.5**depth}


class Unit(layers.Layer):
    def __init__(self, label):
        super().__init__()
        self.dense = layers.Dense(2, use_bias=False, name=label)

    def call(self, x):
        return self.dense(x)


def with_units():
    stem, head = (layers.Dense(2, use_bias=False, name=name) for name in ("stem", "head"))
    norm = layers.LayerNormalization(center=False, name="norm")
    return keras.Sequential([keras.Input((2,)), stem, Unit("one"), Unit("two"), norm, head])


@pytest.mark.once
@pytest.mark.parametrize("blocks", [None, ["one", ["two"]]])
def test_blocks_are_found_or_given(blocks):
    model = with_units()
    assert list(scales(model, layer_decay(model, 0.5, blocks)).values()) == [
        0.125,
        0.25,
        0.5,
        0.5,
        1,
    ]


class Shuffled(keras.Model):
    """It assigns its layers in another order than it calls them."""

    def __init__(self, stem=None):
        super().__init__()
        self.head = layers.Dense(2, use_bias=False, name="head")
        self.blocks = [Unit("three"), Unit("one"), Unit("two")]
        self.stem = stem or layers.Dense(2, use_bias=False, name="stem")

    def call(self, x):
        x = self.stem(x)
        for place in (1, 2, 0):
            x = self.blocks[place](x)
        return self.head(x)


class ByName(Shuffled):
    def call(self, x):
        return super().call(x["first"] + x["others"][1])


class Lookup(layers.Layer):
    def build(self, shape):
        self.table = self.add_weight((4, 2), name="table")

    def call(self, ids):
        assert "int" in keras.backend.standardize_dtype(ids.dtype)
        return keras.ops.take(self.table, ids, axis=0)


def called(model, x):
    model(x)
    return model


def within_a_graph():
    x = keras.Input((2,))
    return keras.Model(x, Shuffled()(x))


@pytest.mark.stack
@pytest.mark.parametrize(
    ("make", "blocks"),
    [
        (lambda: called(Shuffled(), np.ones((1, 2))), None),
        (lambda: called(Shuffled(), np.ones((1, 2))), ["one", "two", "three"]),
        (lambda: called(Shuffled(Lookup(name="stem")), np.ones((1, 2), "int32")), None),
        (lambda: called(ByName(), {"first": np.ones((1, 2)), "others": [np.ones(2)] * 2}), None),
        (within_a_graph, None),
    ],
)
def test_depth_follows_the_calls(make, blocks):
    model = make()
    found = scales(model, layer_decay(model, 0.5, blocks))
    by_layer = {path.split("/")[0]: scale for path, scale in found.items()}
    assert by_layer == {"stem": 0.0625, "one": 0.125, "two": 0.25, "three": 0.5, "head": 1}
    assert not any("call" in vars(layer) for layer in model.layers)


def test_an_order_that_cannot_be_traced_warns():
    model = called(Shuffled(), np.ones((1, 2)))
    model.stem.call = lambda x: x * float(keras.ops.convert_to_numpy(x)[5, 5])
    with pytest.warns(talweg.TalwegWarning, match="cannot tell when .* calls .*'stem'"):
        groups = layer_decay(model, 0.5)
    assert scales(model, groups)["three/kernel"] == 0.125


@pytest.mark.once
def test_derived_groups_cover_lora_and_put_up_with_frozen_layers():
    model = with_units()
    groups = [layer_decay(model, 0.5), no_decay(model)]
    model.layers[1].dense.enable_lora(1)
    model.layers[0].trainable = model.layers[3].trainable = False
    assert scales(model, groups)["one/lora_kernel_a"] == 0.25
    with pytest.warns(talweg.TalwegWarning, match="matches none"):
        scales(with_units(), groups)


@pytest.mark.once
@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: no_decay(keras.Sequential([layers.Dense(1)])), "none yet"),
        (lambda: no_decay("model"), "model='model'"),
        (lambda: layer_decay(small_model("sgd"), 0.5), r"blocks=.*\['table', 'head'\]"),
        (lambda: layer_decay(with_units(), 0), "decay=0"),
        (lambda: layer_decay(with_units(), 0.5, ["one", "too"]), "blocks='too'"),
        (lambda: layer_decay(with_units(), 0.5, ["one", "one|two"]), "two have"),
        (lambda: summary(SGD()), "optimizer.build"),
    ],
)
def test_bad_input(action, message):
    with pytest.raises(ValueError, match=message):
        action()


def test_the_summary_sees_through_wrappers_and_parts():
    table = Adagrad(0.5, lazy=True, jit_compile=False, groups=[Group("table", 0.5, name="slow")])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5)
    rest = keras.optimizers.AdamW(schedule, weight_decay=0.25)
    rest.exclude_from_weight_decay(var_names=["bias"])
    model = small_model(LossScaleOptimizer(EpochClock(Partition({"table": table}, rest), 3)))
    fit(model)
    summary(model.optimizer, (printed := []).append)
    assert [line.split() for line in printed[0].splitlines()[1:]] == [
        ["slow", "1", "160", "0.5", "0.25", "0.25", "0", "Adagrad", "rows", "table/embeddings"],
        ["-", "1", "12", "1", "0.025", "0.1", "0.25", "AdamW", "dense", "head/kernel"],
        ["-", "1", "1", "1", "0.025", "0.1", "0", "AdamW", "dense", "head/bias"],
    ]


def column(given, title):
    summary(given, (printed := []).append)
    header, *rows = map(str.split, printed[0].splitlines())
    return [float(row[header.index(title)]) for row in rows]


@pytest.mark.parametrize(
    ("make", "first"),
    [
        (lambda **k: AdamW(WarmupCosine(0.5, warmup=0.1), **k), 0),
        (lambda **k: AdamW(WarmupCosine(0.5, 1100, warmup=1000), **k), 0),
        (lambda **k: EpochClock(AdamW(OneCycle(0.5, 7000), **k)), 0.02),
        (lambda **k: SGD(LinearWarmup(WarmupCosine(0.5), 77), **k), 0),
        (lambda **k: talweg.optimizers.RectifiedAdam(0.5, total_steps=100, **k), 0.05),
    ],
)
def test_the_summary_straight_after_compile_has_the_peak_rates(make, first):
    optimizer = make(groups=[Group("head", 0.25)])
    model = small_model(optimizer)
    assert column(optimizer, "Peak") == [0.5, 0.125]
    assert column(model, "Rate") == [first, first / 4]


def test_the_summary_finds_the_model_under_mixed_precision(mixed_float16):
    schedule = keras.optimizers.schedules.CosineDecay(0.0, 50, warmup_target=0.5, warmup_steps=13)
    model = small_model(optimizer := keras.optimizers.SGD(schedule))
    assert column(optimizer, "Peak") == [0.5]
    assert model.optimizer.built


@pytest.mark.once
def test_the_summary_does_not_guess_between_two_models():
    optimizer = SGD(0.5)
    models = [small_model(optimizer), small_model(optimizer)]
    with pytest.raises(ValueError, match="2 models are compiled with it"):
        summary(optimizer)
    assert column(models[1], "Rate") == [0.5]


def config(groups):
    return f"""
        optimizer: {{type: adamw, adamw: {{groups: {groups}}}}}
        learning_rate: {{type: constant}}
    """


@pytest.mark.once
def test_groups_from_a_config():
    factory = talweg.config.load(
        config("[{select: head, rate_scale: 4}, {no_decay: true}, {layer_decay: 0.5}]")
    )
    assert talweg.config.load(factory.to_dict()) == factory
    with pytest.raises(ConfigError, match=r"groups.*model=model"):
        factory.build_optimizer()
    model = with_units()
    groups = factory.build_optimizer(model=model).groups
    assert list(scales(model, groups).values()) == [0.125, 0.25, 0.5, 0.5, 4]
    assert list(scales(model, groups, "decay_scale").values()) == [1, 1, 1, 0, 1]


@pytest.mark.once
@pytest.mark.parametrize(
    ("groups", "message"),
    [
        ("[{select: a, rate_scal: 2}]", "rate_scale"),
        ("[{select: a, rate_scale: -2}]", "rate_scale.*-2"),
        ("[{rate_scale: 2}]", "one of `select`"),
        ("[{no_decay: true, rate_scale: 2}]", "only beside `select`"),
        ("head", "list.*head"),
    ],
)
def test_bad_groups_in_a_config(groups, message):
    with pytest.raises(ConfigError, match=message):
        talweg.config.load(config(groups))


@pytest.mark.full
def test_the_range_test_keeps_the_groups():
    model = small_model(AdamW(groups=[Group(".", 0.0)]))
    with pytest.warns(talweg.TalwegWarning, match="never fell"):
        found = talweg.find_learning_rate(model, data(1), steps=5, verbose=0)
    assert len(set(found.losses)) == 1
