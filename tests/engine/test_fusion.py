"""Fused dense steps against the same rule, run one variable at a time."""

import math

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, assert_close, assert_identical, snapshot, tensor, variable
from support.catalogue import RULES, each_in_full, in_full
from talweg.backend import native
from talweg.engine import RuleOptimizer
from talweg.optimizers import SGD, Adam, MovingAverage, RectifiedAdam, Transformed
from talweg.wrappers.nesting import unwrapped

SHAPES = [(), (3,), (4, 3), (2, 3, 2), (3,), (3, 3)]
LARGE = [*SHAPES, (260, 260), *[(60_000,)] * 36]  # more than one block, and than one bucket


@pytest.fixture(autouse=True)
def without_the_dense_kernel(monkeypatch):
    """On torch it would take the place of torch's compiler. `tests/kernels` has its tests."""
    monkeypatch.setattr("talweg.kernels.library.dense_kernel", lambda program: None)


@pytest.fixture
def fused(monkeypatch):
    """The jobs that the back end took. `unfused` runs without any."""
    jobs, fuse = [], native.fuse

    def spy(job):
        runner = None if job.jit_compile == "never" else fuse(job)
        jobs.extend([job] * bool(runner))
        return runner

    monkeypatch.setattr(native, "fuse", spy)
    return jobs


def unfused(optimizer):
    for layer in unwrapped(optimizer):
        vars(layer)["jit_compile"] = "never"  # past the check, for the spy alone
    return optimizer


def train(optimizer, shapes=SHAPES, steps=3, between=lambda step, gradients: None):
    generator = np.random.default_rng(0)
    weights = [variable(generator.normal(size=shape), f"w{i}") for i, shape in enumerate(shapes)]
    optimizer.exclude_from_weight_decay(var_names=["w1"][: len(shapes) - 1])
    for step in range(steps):
        gradients = [tensor(generator.normal(size=shape)) for shape in shapes]
        between(step, gradients)
        optimizer.apply(gradients, weights)
    return snapshot(weights + optimizer.variables)


FUSABLE = {name: make for name, make in RULES.items() if not name.startswith(("Epoch", "SOAP"))}


def check_fused(make, fused, jit_compile):
    """With True, a failure to compile is a warning, and so an error here."""
    options = {"weight_decay": 0.1, "jit_compile": jit_compile}
    options |= {"rowwise": False} if "rowwise" in make.keywords else {}
    assert_close(train(make(**options)), train(unfused(make(**options))), atol=1e-5)
    needs_whole_tensors = make.func.whole_tensor_need or "cautious" in make.keywords
    has_too_few_vectors = make.func is talweg.optimizers.Muon and not jit_compile
    assert bool(fused) != (BACKEND == "torch" and bool(needs_whole_tensors or has_too_few_vectors))


@pytest.mark.in_turn
@each_in_full(FUSABLE, quick=["Nadam", "Prodigy-d0"])
@pytest.mark.full("torch")
def test_every_rule_s_compiled_kernel_gives_the_same_weights_and_state(make, fused):
    check_fused(make, fused, jit_compile=True)


@pytest.mark.backend("torch")  # the others fuse only by compiling
@each_in_full(FUSABLE)
def test_every_rule_over_flat_state_gives_the_same_weights_and_state(make, fused):
    check_fused(make, fused, jit_compile=False)


@pytest.mark.parametrize("keep", [lambda x: x, in_full(native.copy), in_full(lambda x: x * 1)])
@pytest.mark.full("torch")
def test_a_rule_may_keep_its_inputs_under_other_names(keep, fused):
    class Remembering(RuleOptimizer):
        def slots(self):
            return {"last": 0.0, "before_last": 0.0}

        def rule(self, gradient, weight, state, step):
            return weight - gradient, {"last": keep(weight), "before_last": keep(state["last"])}

    weight, optimizer = variable([10.0, 20.0]), Remembering(1.0, jit_compile=True)
    for _ in range(2):
        optimizer.apply([tensor([1, 1])], [weight])
    assert_identical([weight, *optimizer.variables[2:]], [[8, 18], [9, 19], [10, 20]])
    assert fused


@pytest.mark.parametrize(("jit_compile", "rides"), [(True, True), (False, True), (True, False)])
@pytest.mark.full("torch", "jax", "tensorflow")
def test_large_tensors_averages_and_a_changing_rate(jit_compile, rides, fused):
    def new():
        inner = RectifiedAdam(0.1, beta_2=0.9, sma_threshold=4.5, jit_compile=jit_compile)
        return MovingAverage(
            inner if rides else Transformed(inner, []), 0.5, jit_compile=jit_compile
        )

    def run(optimizer):
        def between(step, _):
            optimizer.learning_rate = 0.1 / (step + 1)

        return train(optimizer, LARGE, 6, between)

    assert_close(run(new()), run(unfused(new())), atol=1e-5)
    assert len(fused) == (3 - rides) * (jit_compile or BACKEND == "torch")  # each compiled once


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.full("tensorflow")
def test_changed_settings_and_missing_gradients_are_followed(fused):
    def run(optimizer):
        def between(step, gradients):
            optimizer.inner_optimizer.beta_1 = 0.5 if step else 0.9
            if step == 2:
                gradients[2] = None

        return train(optimizer, steps=4, between=between)

    def new(jit_compile=BACKEND != "torch"):
        return MovingAverage(Adam(0.1, jit_compile=jit_compile), 0.5, jit_compile=jit_compile)

    assert_close(run(new()), run(unfused(new())), atol=1e-5)
    assert len(fused) >= 4


def test_state_goes_from_one_path_to_another(tmp_path):
    def new_model(jit_compile):
        dense = [keras.layers.Dense(3, kernel_initializer="identity") for _ in range(3)]
        model = keras.Sequential([keras.Input((3,)), *dense])
        model.compile(Adam(0.1, jit_compile=jit_compile), "mse")
        model.train_on_batch(np.eye(3), np.ones((3, 3)))
        return model

    first, second = new_model(BACKEND != "torch"), new_model(False)
    first.train_on_batch(np.eye(3), np.zeros((3, 3)))
    first.save_weights(tmp_path / "model.weights.h5")
    second.load_weights(tmp_path / "model.weights.h5")
    assert_identical(second.optimizer.variables, first.optimizer.variables)
    for model in (first, second):
        model.train_on_batch(np.eye(3), np.ones((3, 3)))
    assert_close(second.weights, first.weights)


@pytest.mark.backend("torch")
@pytest.mark.parametrize(
    "direction",
    [
        lambda g, step: g / native.sqrt(native.total(g * g)),
        lambda g, step: g * len(g.shape),
        lambda g, step: g / math.prod(g.shape),
        lambda g, step: g if step.number > 1 else -g,
    ],
)
def test_a_rule_that_is_not_provably_element_wise_is_not_flattened(direction, fused):
    class Undeclared(RuleOptimizer):
        def rule(self, gradient, weight, state, step):
            return weight - direction(gradient, step), state

    assert_identical(train(Undeclared(1.0)), train(unfused(Undeclared(1.0))))
    assert not fused


@pytest.mark.backend("torch")
@pytest.mark.cpu
@pytest.mark.full
def test_without_a_compiler_it_runs_in_blocks(fused):
    import torch._inductor.config

    shapes = [(1024, 1024)]
    with torch._inductor.config.patch({"cpp.cxx": (None, "absent"), "force_disable_caches": True}):
        quiet = train(Adam(0.25), shapes)
        with pytest.warns(talweg.TalwegWarning, match="runs uncompiled"):
            assert_identical(train(Adam(0.25, jit_compile=True), shapes), quiet)
    assert len(fused) == 2
    assert_close(quiet, train(unfused(Adam(0.25)), shapes))


@pytest.mark.backend("torch")
@pytest.mark.full
def test_weights_move_only_if_nothing_points_at_them_and_may_move_away_again():
    import torch

    for is_watched in (True, False):
        weights = [variable([1.0, 2.0], f"w{i}") for i in range(4)]
        alias = weights[1].value.detach() if is_watched else None
        optimizer, ones = SGD(0.25, jit_compile=True), [tensor([1, 1])] * 4
        optimizer.apply(ones, weights)
        homes = {weight.value.untyped_storage().data_ptr() for weight in weights}
        assert len(homes) == (4 if is_watched else 1)
        stale = (weights[0].value ** 2).sum()
        weights[2].value.data = weights[2].value.data.clone()
        optimizer.apply(ones, weights)
        assert_identical([*weights, weights[1] if alias is None else alias], [[0.5, 1.5]] * 5)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            torch.autograd.backward(stale)


@pytest.mark.backend("torch")
@pytest.mark.full
@pytest.mark.parametrize("shape", [(0,), (), (300, 300)])
def test_one_kernel_serves_any_length_and_any_layout_of_the_gradient(shape, fused):
    def run(optimizer):
        weight = variable(np.full(shape, 2.0))
        for gradient in [weight.value.detach(), tensor(3.0).expand(shape)] * 2:
            optimizer.apply([gradient], [weight])
        return snapshot([weight, *optimizer.variables])

    assert_close(run(Adam(0.5, jit_compile=True)), run(unfused(Adam(0.5))))
    assert len(fused) == 1


@pytest.mark.backend("tensorflow")
def test_a_large_kernel_is_fused_within_a_graph_s_conditionals(fused):
    def weights(inner):
        model = keras.Sequential(
            [keras.Input((256,)), keras.layers.Dense(256, None, True, "identity")]
        )
        model.compile(talweg.optimizers.LossScaleOptimizer(inner), "mse", jit_compile=False)
        model.fit(np.eye(256), np.ones((256, 256)), 64, shuffle=False, verbose=0)
        return model.weights

    def new():
        return MovingAverage(Adam(0.1, gradient_accumulation_steps=2))

    assert_close(weights(new()), weights(unfused(new())), atol=1e-5)
    assert len(fused) == 2


def test_a_bad_setting():
    for make in (Adam, lambda **options: MovingAverage("sgd", **options)):
        with pytest.raises(ValueError, match="jit_compile='yes'"):
            make(jit_compile="yes")
