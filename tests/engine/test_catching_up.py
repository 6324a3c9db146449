"""`catch_up` against dense NumPy, on every path."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    assert_close,
    assert_identical,
    compiled_apply,
    dense,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import ELEMENT_WISE, cases, in_full
from support.numpy_rules import MaskedDenseModel
from talweg import Rows, TalwegWarning, optimizers
from talweg.engine import RuleOptimizer, native
from talweg.groups import Group

ROWS = 8
START = np.random.default_rng(0).uniform(-1, 1, (ROWS, 3))
LATE = 100_000  # updates, after which no bias is left to correct
WITH_IDLE = {
    "Adam": ("Adam", {"epsilon": 1e-12}),
    "Adam-amsgrad": ("Adam", {"amsgrad": True, "beta_2": 0.5}),
    "Adam-rowwise": ("Adam", {"rowwise": True, "epsilon": 1e-12}),
    "Adam-no-momentum": ("Adam", {"beta_1": 0.0}),
    "AMSGrad": ("AMSGrad", {}),
    "Nadam": ("Nadam", {"schedule_decay": None, "epsilon": 1e-12}),
    "RectifiedAdam": ("RectifiedAdam", {"epsilon": 1e-12}),
    "SGD": ("SGD", {"momentum": 0.8}),
    "SGD-nesterov": ("SGD", {"momentum": 0.995, "nesterov": True}),
    "SGD-undamped": ("SGD", {"momentum": 1.0}),
    "RMSprop": ("RMSprop", {}),
    "RMSprop-all": ("RMSprop", {"momentum": 0.5, "centered": True}),
    "PowerSign": ("PowerSign", {}),
}


def stream(steps=40, seed=0):
    """Row 0 is in every step, and the others are ever rarer. The last two steps have them all.

    So in the end no row is ahead of its gap.
    """
    generator, chances = np.random.default_rng(seed), 0.6 ** np.arange(ROWS)
    for step in range(steps):
        is_touched = (generator.random(ROWS) < chances) | (step >= steps - 2)
        yield generator.normal(size=(ROWS, 3)) * is_touched[:, None]


def as_rows(gradient):
    return Rows(tensor(np.arange(ROWS), "int32"), tensor(gradient))


def trained(optimizer, gradients, form=as_rows, start=0):
    table = variable(START)
    apply = compiled_apply(optimizer, [table], xla=False)
    if start:
        optimizer.iterations.assign(start)
    for gradient in gradients:
        apply([form(gradient)])
    return snapshot([table])[0]


def by_numpy(name, arguments, gradients, start=0, rates=None):
    model = MaskedDenseModel(name, {"learning_rate": 0.01} | arguments, [START])
    model.t = start
    for step, gradient in enumerate(gradients):
        model.rate = rates[step] if rates else model.rate
        model.apply([gradient])
    return model.weights[0]


def catching_up(name, **arguments):
    return getattr(optimizers, name)(
        **{"learning_rate": 0.01} | arguments, lazy=True, catch_up=True
    )


@pytest.mark.parametrize("case", cases(WITH_IDLE, quick=["Adam", "SGD-nesterov"]))
@pytest.mark.stack
def test_at_a_constant_rate_every_row_ends_on_the_dense_numbers(case):
    name, arguments = case
    optimizer = catching_up(name, **arguments)
    ours = trained(optimizer, stream(), start=LATE)
    assert_close([ours], [by_numpy(name, arguments, stream(), LATE)], atol=1e-5)


@pytest.mark.cpu
@pytest.mark.parametrize("case", cases(WITH_IDLE, quick=["Adam"]))
def test_a_kernel_gives_the_numbers_of_the_other_paths(case):
    name, arguments = case[0], case[1] | {"weight_decay": 0.5}
    by_kernel = catching_up(name, **arguments)
    results = [trained(by_kernel, stream(12))] * 2
    plain = [catching_up(name, **arguments, jit_compile=False) for _ in range(2)]
    assert_close(results, [trained(plain[0], stream(12)), trained(plain[1], stream(12), tensor)])
    assert_close(by_kernel.variables, plain[0].variables)
    assert by_kernel.table_paths()[0].path == "kernel"


@pytest.mark.parametrize("make", cases(ELEMENT_WISE, quick=["Adan"]))
@pytest.mark.in_turn
def test_a_row_that_is_always_touched_gets_the_dense_numbers(make):
    if make.keywords.get("cautious"):  # it counts the entries of all rows
        make = type(make)(make, cautious=False)
    ours = trained(make(weight_decay=0.5, lazy=True, catch_up=True), stream(8))
    expected = by_numpy(make.func.__name__, make.keywords | {"weight_decay": 0.5}, stream(8))
    assert_close([ours[0]], [expected[0]], atol=1e-5)


@pytest.mark.parametrize("decay", [0.0, 0.3])
def test_adam_keeps_to_the_manual_s_bound_under_a_schedule(decay):
    """For each gap: a row's whole coast, times the shares by which rate and weight change in it."""
    rates, t = 0.01 * np.linspace(1, 0.1, 300), np.arange(1, 301)
    corrected = rates * np.sqrt(1 - 0.999**t) / (1 - 0.9**t)
    model = MaskedDenseModel("Adam", {"weight_decay": decay}, [START])
    bound, coasts, last = np.zeros_like(START), np.zeros_like(START), np.zeros(ROWS, int)
    for step, gradient in enumerate(stream(300)):
        model.rate = rates[step]
        model.apply([gradient])
        for row in np.flatnonzero(gradient.any(axis=1)):
            gap = slice(last[row], step + 1)
            change = np.ptp(corrected[gap]) + corrected[gap].max() * decay * rates[gap].sum()
            bound[row] += coasts[row] * change
            momentum, velocity = (model.slots[0][name][row] for name in "mv")
            coasts[row], last[row] = 9.05 * np.abs(momentum) / np.sqrt(velocity), step

    def errors(**options):
        schedule = keras.optimizers.schedules.PolynomialDecay(0.01, 299, 0.001)
        optimizer = optimizers.LazyAdam(schedule, weight_decay=decay, **options)
        return np.abs(trained(optimizer, stream(300)) - model.weights[0])

    caught_up, lazy = errors(catch_up=True), errors()
    assert np.all(caught_up <= bound + 1e-5)
    assert np.any(lazy > bound + 1e-5)
    assert caught_up.mean() < lazy.mean() / 5


def test_a_row_is_moved_ahead_for_a_gap_like_its_last():
    """So its next lookup sees where the dense optimizer would have taken it."""
    gradients = [np.ones((ROWS, 3)) * (step % 5 == 4) for step in range(14)]
    ours = trained(catching_up("SGD", momentum=0.9), gradients[:10])
    assert_close([ours], [by_numpy("SGD", {"momentum": 0.9}, gradients)])


class Halving(RuleOptimizer):
    def rule(self, gradient, weight, state, step):
        return weight - step.learning_rate * gradient / 2, state


def test_a_users_decay_follows_schedules_groups_and_exclusions():
    tables = [variable(START, name) for name in ("plain", "scaled", "excluded", "held")]
    rates = [0.1 * 0.9**step for step in range(20)]
    groups = [Group("scaled", 0.5, decay_scale=3.0), Group("held", 0.0)]
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.9)
    optimizer = Halving(schedule, weight_decay=0.5, groups=groups, lazy=".", catch_up=True)
    optimizer.exclude_from_weight_decay(var_names=["excluded"])
    apply, expected = compiled_apply(optimizer, tables, xla=False), np.array([START] * 4)
    for step, (rate, gradient) in enumerate(zip(rates, stream(20), strict=True)):
        optimizer.groups[1].rate_scale = released = float(not 4 <= step < 12)
        apply([as_rows(gradient)] * 4)
        own_rates = rate * np.array([1, 0.5, 1, released]).reshape(4, 1, 1)
        decays = 0.5 * np.array([1, 3, 0, 1]).reshape(4, 1, 1)
        expected = expected * (1 - own_rates * decays) - own_rates * gradient / 2
    assert_close(tables, expected)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("steps", [None, 2])
def test_a_table_without_a_gradient_misses_nothing(steps):
    def run(**options):
        tables = [variable(START), variable(START)]
        optimizer = optimizers.SGD(
            0.1, 0.8, weight_decay=0.01, gradient_accumulation_steps=steps, **options
        )
        for step, gradient in enumerate(stream(8)):
            given = as_rows(gradient) if options else tensor(gradient)
            for _ in range(steps or 1):
                optimizer.apply([given, None if 2 <= step < 5 else given], tables)
        return snapshot(tables)

    assert_close(run(lazy=True, catch_up=True), run(), atol=2e-3)  # the decay of the moves


@pytest.mark.parametrize("start", [10_000_000, 2**24 - 7])
def test_after_millions_of_steps(start):
    """The sum of the decays is far larger than a step's, and the clock passes its turn."""
    table, gradients = variable(START), list(stream(200))
    optimizer = catching_up("SGD", momentum=0.8, weight_decay=3e-4)
    apply = compiled_apply(optimizer, [table], xla=False)
    state = {v.name.partition("catch_up_")[2]: v for v in optimizer.variables}
    state["totals"].assign(np.array([[start, 100.0, 0.0]]))
    state["notes"].assign(np.tile([start, 0.0, 100.0], (ROWS, 1)))
    for gradient in gradients:
        apply([as_rows(gradient)])
    expected = by_numpy("SGD", {"momentum": 0.8, "weight_decay": 3e-4}, gradients)
    assert_close([table], [expected], atol=5e-5)
    clock, decay, _ = snapshot([state["totals"]])[0][0]
    assert (clock, decay) == ((start + 200) % 2**24, pytest.approx(100 + 6e-4, abs=8e-6))


def test_a_cautious_row_does_not_move_without_a_gradient():
    gradients = [np.ones((ROWS, 3)) * (step in (0, 5)) for step in range(6)]
    ours = trained(catching_up("SGD", momentum=0.5, cautious=True), gradients)
    assert_close([ours], [by_numpy("SGD", {"momentum": 0.5, "cautious": True}, gradients)])


def test_a_first_touch_with_no_epsilon_is_finite():
    assert np.isfinite(trained(catching_up("Adam", epsilon=0.0), stream(6))).all()


@pytest.mark.parametrize("dtype", ["bfloat16", in_full(None)])
def test_it_adds_12_bytes_a_row(dtype):
    def size(**options):
        optimizer = optimizers.LazyAdam(state_dtype=dtype, **options)
        optimizer.build([variable(np.ones((1000, 4))), variable(np.ones(1000), "bias")])
        return sum(v.numpy().nbytes for v in optimizer.variables)

    assert size(catch_up=True) - size() == 12 * 1000 + 12


class Heavy(RuleOptimizer):
    def slots(self):
        return {"push": 0.0}

    def rule(self, gradient, weight, state, step):
        push = state["push"] / 2 + gradient
        return weight - step.learning_rate * push, {"push": push}

    def idle(self, state, steps, step):
        left = state["push"] * native.exp(steps * np.log(0.5).item())
        return -step.learning_rate * (state["push"] - left), {"push": left}


def test_a_users_own_idle():
    ours = trained(Heavy(0.01, lazy=True, catch_up=True), stream())
    assert_close([ours], [by_numpy("SGD", {"momentum": 0.5}, stream())])


def test_an_inherited_idle_is_not_taken_for_another_rule():
    class Lighter(Heavy):
        def rule(self, gradient, weight, state, step):
            return super().rule(gradient, weight, {"push": state["push"] / 4}, step)

    with pytest.warns(TalwegWarning, match="Lighter has no `idle`"):
        ours = trained(Lighter(0.01, lazy=True, catch_up=True), stream(8))
    assert_identical([ours], [trained(Lighter(0.01, lazy=True), stream(8))])


def test_addons_classes_catch_up_with_their_own_decay():
    def run(form, **options):
        optimizer = talweg.addons.optimizers.SGDW(1e-4, 0.01, lambda: 0.8, **options)
        return trained(optimizer, stream(), form)

    assert_close([run(as_rows, lazy=True, catch_up=True)], [run(tensor)], atol=2e-4)


class OwnDecay(Halving):
    def decay_share(self, weight_decay, step):
        return None


class StraySlot(Heavy):
    def idle(self, state, steps, step):
        return None, {"pull": state["push"]}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: optimizers.Adam(catch_up=True), "pass `lazy=True` too"),
        (lambda: optimizers.LazyAdam(catch_up="yes"), "catch_up='yes'"),
        (lambda: optimizers.LAMB(catch_up=True), "needs an element-wise rule"),
        (lambda: catching_up("Adam", beta_2=0.5), r"beta_1\*\*2 < beta_2.*beta_2=0.5"),
        (lambda: OwnDecay(0.1, weight_decay=0.1, lazy=True, catch_up=True), "gives None"),
        (lambda: StraySlot(0.1, lazy=True, catch_up=True), r"Received: \['pull'\]"),
    ],
)
def test_what_cannot_catch_up_is_refused_before_a_weight_moves(make, message):
    table = variable(START)
    with pytest.raises(ValueError, match=message):
        make().apply([Rows([1], tensor([[1, 1, 1]]))], [table])
    assert_close([table], [START])


def test_it_is_not_switched_on_a_built_optimizer():
    optimizer = optimizers.LazyAdam()
    optimizer.apply([tensor(dense([1], [[1, 1, 1]], ROWS))], [variable(START)])
    with pytest.raises(ValueError, match="Create a new optimizer"):
        optimizer.catch_up = True
    assert optimizer.catch_up is False
