"""Layers, the order of the build, and the reach of the schema."""

import inspect
import json

import jsonschema
import keras
import pytest

import talweg
from support.arrays import assert_close, tensor, variable
from talweg import optimizers
from talweg.config import ConfigError, OptimizerFactory, catalogue, json_schema, load
from talweg.wrappers.nesting import unwrapped

BASE = {"optimizer": {"type": "sgd"}, "learning_rate": {"type": "constant"}}
REQUIRED = {
    "boundaries": [2, 4],
    "values": [0.1, 0.2, 0.3],
    "schedule": {"type": "power", "power": {"initial_learning_rate": 0.5}},
    "schedules": [0.1, {"type": "constant"}, 0.3],
    "scale_fn": "tests>halved",
    "default_optimizer": {"type": "adam"},
    "optimizer_map": {"bias": {"type": "lion"}},
    "default": {"type": "adam"},
    "parts": {"bias": {"type": "lion"}},
    "total_steps": 10,
}


@keras.saving.register_keras_serializable("tests")
def halved(x):
    return 0.5


def choice(family, name):
    block = catalogue.families()[family].kinds[name].block
    required = [field for field, info in block.model_fields.items() if info.is_required()]
    fields = {f: REQUIRED.get(f, 0.5 if "rate" in f or "factor" in f else 3) for f in required}
    if name.startswith("step_cosine"):
        fields["values"] = [0.1, 0.2]
    return {"type": name, name: fields}


def layers(optimizer):
    return [type(layer).__name__ for layer in unwrapped(optimizer)]


def classes(module, base):
    members = [x for x in vars(module).values() if inspect.isclass(x) and issubclass(x, base)]
    return {cls for cls in members if cls is not base and not inspect.isabstract(cls)}


@pytest.mark.full("tensorflow")
def test_every_optimizer_and_schedule_can_be_named():
    validator, built = jsonschema.Draft202012Validator(json_schema()), set()
    validator.check_schema(validator.schema)
    blocks = [{key: {}} for key in catalogue.WRAPPERS if key != "latest_average"]
    blocks += [{"latest_average": {"window": 2, "period": 3}}]
    blocks += [{"loss_scale": {}, "epoch_clock": {}}]
    blocks += [{"gradient_transformers": [{"type": "gradient_centralization"}]}]
    for key, family in catalogue.CHOICES.items():
        blocks += [{key: choice(family, name)} for name in catalogue.families()[family].kinds]
    for block in blocks:
        factory = load(BASE | block)
        assert load(json.loads(json.dumps(factory.to_dict()))) == factory
        validator.validate(factory.to_dict())
        for layer in unwrapped(factory.build_optimizer()):
            # On torch, Keras's classes give instances of a subclass with the same name.
            built |= {cls for cls in type(layer).__mro__ if cls.__name__ == type(layer).__name__}
        built.add(type(factory.build_learning_rate()))
    base = keras.optimizers.schedules.LearningRateSchedule
    wanted = classes(talweg.schedules, base) | classes(keras.optimizers.schedules, base)
    wanted |= classes(optimizers, keras.Optimizer) | classes(keras.optimizers, keras.Optimizer)
    assert not wanted - built
    assert not validator.is_valid({"trainer": {"optimizer_config": {"ema": {"decay": 1}}}})


def test_defaults_lie_under_and_overrides_over(tmp_path):
    (tmp_path / "defaults.yaml").write_text(
        "trainer: {optimizer_config: {ema: {}, optimizer: {type: sgd, SGD: {nesterov: true}}}}"
    )
    source = {
        "optimizer": {"sgd": {"momentum": 0.5, "clipnorm": 1}},
        "learning_rate": {"type": "power"},
    }
    overrides = [
        "trainer.optimizer_config.learning_rate.power.initial_learning_rate=1e-2",
        "trainer.train_steps=7",
        {"optimizer.sgd.clipnorm": None},
    ]
    factory = load(source, tmp_path / "defaults.yaml", overrides)
    inner = factory.build_optimizer().inner_optimizer
    assert (inner.momentum, inner.nesterov, inner.clipnorm) == (0.5, True, None)
    assert (float(inner.learning_rate), factory.train_steps) == (pytest.approx(0.01), 7)
    assert layers(load(factory, overrides="ema=null").build_optimizer()) == ["SGD"]
    assert source["optimizer"]["sgd"]["clipnorm"] == 1
    assert load({"task": {}}, defaults=BASE) == OptimizerFactory(BASE) != factory


def test_a_detection_file_takes_overrides_in_both_vocabularies():
    text = (
        "train_config { optimizer { adam_optimizer { learning_rate { constant_learning_rate {} }}}}"
    )
    overrides = [
        "train_config.optimizer.use_moving_average=false",
        "train_config.gradient_clipping_by_norm=5",
        "optimizer.adam_optimizer.epsilon=0.5",
        "optimizer.adam.lazy=true",
    ]
    optimizer = load(text, overrides=overrides).build_optimizer()
    assert (optimizer.global_clipnorm, optimizer.epsilon, optimizer.lazy) == (5, 0.5, True)
    with pytest.raises(ConfigError, match="Object Detection keys"):
        load(BASE, overrides=overrides[0])
    with pytest.raises(ConfigError, match="gradient_clipping_by_norm"):
        load(text, overrides="train_config.gradient_clipping=5")


def test_the_order_of_the_build():
    factory = load(BASE | {"ema": {}})
    optimizer = factory.build_optimizer(
        0.5, [lambda pairs: [(2 * g, v) for g, v in pairs]], optimizers.SkipNonFinite
    )
    assert layers(optimizer) == ["SkipNonFinite", "ExponentialMovingAverage", "Transformed", "SGD"]
    weight = variable([3.0])
    optimizer.apply([tensor([1.0])], [weight])
    assert_close([weight], [[2]])
    bare = factory.build_optimizer(use_ema=False)
    assert layers(bare) == ["SGD"]
    assert factory.add_ema(bare).inner_optimizer is bare is load(BASE).add_ema(bare)
    everything = {key: {} for key in ("swa", "loss_scale", "lookahead", "epoch_clock")}
    assert layers(load(BASE | everything).build_optimizer()) == [
        "EpochLossScaleOptimizer", "SWA", "Lookahead", "EpochClock", "SGD",
    ]  # fmt: skip


def test_what_the_build_refuses():
    clipping = load(BASE, overrides="optimizer.sgd.clipnorm=1")
    with pytest.raises(ConfigError, match=r"sgd.clipnorm: 1.0 cannot be combined"):
        clipping.build_optimizer(gradient_transformers=[list])
    with pytest.raises(ValueError, match=r"must return an optimizer\. Received: None"):
        clipping.build_optimizer(postprocessor=lambda optimizer: None)
    with pytest.raises(ValueError, match="lr=-1"):
        clipping.build_optimizer(-1)


def test_a_cycling_polynomial_holds_its_rate_before_the_offset():
    fields = {"initial_learning_rate": 1, "decay_steps": 10, "cycle": True, "offset": 5}
    factory = load(BASE | {"learning_rate": {"type": "polynomial", "polynomial": fields}})
    assert_close([[factory.build_learning_rate()(s) for s in (0, 5, 10)]], [[1, 1, 0.50005]])


@pytest.fixture
def own_registry():
    yield
    catalogue.families.cache_clear()


@pytest.mark.usefixtures("own_registry")
def test_registering_types_of_one_s_own():
    @talweg.config.register_optimizer("sgd_torch")
    def heavy(learning_rate, mass: float = 0.5):
        return optimizers.SGD(learning_rate, mass)

    talweg.config.register_schedule("flat", talweg.schedules.Constant)
    block = {
        "optimizer": {"type": "sgd_torch", "sgd_torch": {"mass": "0.25"}},
        "learning_rate": {"type": "flat", "flat": {"learning_rate": 2}},
    }
    optimizer = load(block).build_optimizer()
    assert (optimizer.momentum, float(optimizer.learning_rate)) == (0.25, 2)
    assert "sgd_torch" in json_schema()["$defs"]["optimizer"]["properties"]
    with pytest.raises(ConfigError, match="Did you mean 'mass'"):
        load(block, overrides="optimizer.sgd_torch.mas=1")
    with pytest.raises(ValueError, match="name='Adam'"):
        talweg.config.register_optimizer("Adam", heavy)


def with_fields(name, fields):
    return {"optimizer": {"type": name, name: fields}, "learning_rate": {"type": "constant"}}


@pytest.mark.once
@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"global_clipnorm": 5}, "global_clipnorm=5 has no effect.*norm=1.*`talweg_adamw`"),
        ({"clipvalue": 3, "gradient_clip_norm": 2}, "clipvalue=3 has no effect.*norm=2"),
        ({"global_clipnorm": 2, "gradient_clip_norm": 5}, "gradient_clip_norm=5 has no effect"),
    ],
)
def test_a_limit_that_the_garden_s_other_one_overrides_warns(fields, message):
    with pytest.warns(talweg.TalwegWarning, match=message):
        load(with_fields("adamw", fields))


@pytest.mark.once
def test_limits_that_hold_give_no_warning_until_one_is_raised():
    for limit, first in [(5, 0), (5, 5), (0.5, 1)]:
        fields = {"global_clipnorm": limit, "gradient_clip_norm": first}
        optimizer = load(with_fields("adamw", fields)).build_optimizer()
    with pytest.warns(talweg.TalwegWarning, match="global_clipnorm=5 has no effect"):
        optimizer.global_clipnorm = 5


@pytest.mark.once
def test_torch_s_eps_is_pointed_to_its_placement():
    with pytest.raises(ConfigError, match="'epsilon', with `torch_epsilon: true`"):
        load(with_fields("talweg_adamw", {"eps": 1e-8}))


@pytest.mark.once
def test_a_null_for_a_number_with_a_default_is_not_called_missing():
    with pytest.raises(ConfigError, match=r"weight_decay: this cannot be null.* leave it out\.$"):
        load(with_fields("talweg_adamw", {"weight_decay": None}))
