"""The dense kernel against the same rule in torch's own operations."""

import math

import numpy as np
import pytest

from support.arrays import assert_close, assert_identical, snapshot, tensor, variable
from support.catalogue import ELEMENT_WISE, each_in_full
from support.raw_kernels import HAS_KERNELS
from talweg.backend import native
from talweg.engine import RuleOptimizer
from talweg.groups import Group
from talweg.kernels import library
from talweg.optimizers import SGD, Adam, Lookahead, MovingAverage

pytestmark = [
    pytest.mark.backend("torch"),
    pytest.mark.cpu,
    pytest.mark.skipif(not HAS_KERNELS, reason="a stack without the extra `fast`"),
]

SHAPES = [(), (3,), (0, 2), (4, 3), (2, 3, 2), (8,), (2**16,), (3, 2**16 + 1)]


@pytest.fixture
def calls(monkeypatch):
    """For each call of a dense kernel, the number of its tensors."""
    counts, load = [], library.dense_kernel

    def spy(program):
        kernel = load(program)
        assert kernel, "the kernel does not compile"
        return lambda count, *rest: counts.append(count) or kernel(count, *rest)

    monkeypatch.setattr(library, "dense_kernel", spy)
    return counts


def train(make, jit_compile, shapes=SHAPES, change=lambda step, weights, gradients: None):
    generator = np.random.default_rng(0)
    weights = [variable(generator.normal(size=shape), f"w{i}") for i, shape in enumerate(shapes)]
    optimizer = make(jit_compile=jit_compile)
    for step in range(3):
        gradients = [tensor(generator.normal(size=shape)) for shape in shapes]
        change(step, weights, gradients)
        optimizer.apply(gradients, weights)
    return snapshot(weights + optimizer.variables)


def assert_same_as_eager(make, **arguments):
    assert_close(train(make, "auto", **arguments), train(make, False, **arguments), atol=1e-5)


RULES = {
    name: make
    for name, make in ELEMENT_WISE.items()
    if name != "Muon" and not {"cautious", "rowwise", "state_dtype"} & make.keywords.keys()
}


@each_in_full(RULES, quick=["Nadam"])
def test_every_element_wise_rule_takes_the_kernel(make, calls):
    assert_same_as_eager(lambda **options: make(weight_decay=0.1, **options))
    assert sum(calls) == 3 * len(SHAPES)


@pytest.mark.stack
def test_groups_and_averages_share_one_call(calls):
    def make(**options):
        groups = [Group("w1", 0.5), Group("w7", 0.0), Group("w6", 2.0)]
        return MovingAverage(Adam(0.1, groups=groups, **options), 0.5, **options)

    assert_same_as_eager(make)
    assert calls == [len(SHAPES)] * 3


def test_an_average_in_a_pass_of_its_own(calls):
    assert_same_as_eager(lambda **options: MovingAverage(Lookahead(SGD(**options)), **options))
    assert len(calls) == 6


def test_an_average_that_takes_all_of_the_weight_equals_it(calls):
    weight, optimizer = variable([1e8, 1.0]), MovingAverage(SGD(1.0, jit_compile=True), 0.0)
    for gradient in ([0, 0], [1e8, 0], [-1e-3, 0]):
        optimizer.apply([tensor(gradient)], [weight])
        expected = snapshot([weight])
        with optimizer.averaged():
            assert_identical([weight], expected)
    assert calls


def test_the_number_of_threads_changes_no_bit(calls, monkeypatch):
    results = []
    for threads in ("1", "5"):
        monkeypatch.setenv("TALWEG_NUM_THREADS", threads)
        results.append(train(Adam, "auto"))
    assert_identical(*results)
    assert len(calls) == 6


def test_small_sets_compile_nothing_unless_asked(calls):
    train(Adam, "auto", [(3,)] * 5)
    assert not calls
    train(Adam, True, [(3,)] * 5)
    assert calls == [5] * 3


def test_without_a_working_llvmlite_torch_does_the_work(monkeypatch):
    tries = []
    monkeypatch.setattr("talweg.kernels.compiler.load", lambda *given: tries.append(given) or 1 / 0)
    monkeypatch.setattr(library, "dense_kernel", library.dense_kernel.__wrapped__)
    assert_identical(train(Adam, "auto"), train(Adam, False))
    assert tries


SQUARES = [(96, 96)] * 3
GRADIENTS = {
    "transposed": lambda weights, gradient: gradient.T,
    "expanded": lambda weights, gradient: gradient[0, 0].expand(96, 96),
    "its own weight": lambda weights, gradient: weights[1].value.detach(),
    "a later weight": lambda weights, gradient: weights[2].value.detach(),
}


@pytest.mark.parametrize("odd", GRADIENTS.values(), ids=GRADIENTS)
def test_a_gradient_may_lie_anywhere(odd, calls):
    def change(step, weights, gradients):
        gradients[1] = odd(weights, gradients[1])

    assert_same_as_eager(Adam, shapes=SQUARES, change=change)
    assert len(calls) == 3


def test_a_gradient_is_read_before_the_weight_that_it_lies_in_is_written(calls):
    weights = [variable([1.0, 2.0], "first"), variable([0.0, 0.0], "second")]
    SGD(1.0, jit_compile=True).apply([tensor([1, 1]), weights[0].value.detach()], weights)
    assert_identical(weights, [[0, 1], [-1, -2]])
    assert calls


MOVES = {
    "to new memory": (lambda weights: weights[1].value.data.clone(), 3),
    "into a transposed view of itself": (lambda weights: weights[1].value.data.T, 1),
    "onto another weight": (lambda weights: weights[0].value.data, 1),
}


@pytest.mark.parametrize(("moved", "call_count"), MOVES.values(), ids=MOVES)
def test_a_weight_may_move_between_steps(moved, call_count, calls, monkeypatch):
    def change(step, weights, gradients):
        if step == 1:
            weights[1].value.data = moved(weights)

    actual = train(Adam, "auto", SQUARES, change)
    monkeypatch.setattr(native, "fuse", lambda job: None)
    assert_close(actual, train(Adam, False, SQUARES, change), atol=1e-5)
    assert len(calls) == call_count


def test_only_plain_memory_of_the_right_size_has_an_address():
    import torch

    from talweg.backend.torch.addresses import addresses_of

    good, freed = torch.ones(4), torch.ones(4)
    freed.untyped_storage().resize_(0)
    assert addresses_of([good, torch.ones(0)], [4, 0])[0] == good.data_ptr()
    subclass = good.as_subclass(type("Sharded", (torch.Tensor,), {}))
    for bad in (freed, good.double(), good[:3], torch.ones(8)[::2], good.to("meta"), subclass):
        assert addresses_of([good, bad], [4, 4]) is None


def test_autograd_notices_the_write(calls):
    weight = variable([1.0, 2.0])
    stale = (weight.value**2).sum()
    SGD(0.25, jit_compile=True).apply([tensor([1, 1])], [weight])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()
    assert calls


@pytest.mark.parametrize(
    "direction",
    [
        lambda g, step: g / native.sqrt(native.total(g * g)),
        lambda g, step: g - g.mean(-1, keepdim=True),
        lambda g, step: g * len(g.shape),
        lambda g, step: g / math.prod(g.shape),
        lambda g, step: g if step.number > 1 else -g,
        lambda g, step: g * step.updates,
    ],
)
def test_a_rule_that_is_not_provably_right_gets_no_kernel(direction, calls):
    class Undeclared(RuleOptimizer):
        def rule(self, gradient, weight, state, step):
            return weight - direction(gradient, step), state

    assert_same_as_eager(lambda **options: Undeclared(1.0, **options), shapes=SQUARES)
    assert not calls
