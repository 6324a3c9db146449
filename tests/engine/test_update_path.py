"""The path of an update: its length, its context, and the hooks that programs override."""

import inspect
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, compiled_apply, tensor, variable
from support.catalogue import NESTED, wrap
from talweg import optimizers
from talweg.engine import RuleOptimizer, native
from talweg.engine.chain.context import Context
from talweg.optimizers import SGD, EpochClock, LazyAdam, Lookahead, MovingAverage

STAIRS = keras.optimizers.schedules.PiecewiseConstantDecay([0, 1], [1.0, 0.5, 0.25])


@pytest.mark.parametrize("as_kernel", [False, pytest.param(True, marks=pytest.mark.cpu)])
def test_a_gradient_reaches_its_rule_in_under_20_frames(as_kernel, monkeypatch):
    frames, package = [], str(Path(talweg.__file__).parent)
    owner, name = (talweg.backend.kernels, "update") if as_kernel else (LazyAdam, "rule")
    original = getattr(owner, name)

    def counting(*arguments, **keywords):
        frames.append([f.function for f in inspect.stack(0) if f.filename.startswith(package)])
        return original(*arguments, **keywords)

    monkeypatch.setattr(owner, name, counting)
    inner = LazyAdam(jit_compile="auto" if as_kernel else False)
    optimizer = optimizers.LossScaleOptimizer(MovingAverage(inner))
    rows = talweg.Rows(tensor([1], "int32"), tensor([[1, 1]]))
    compiled_apply(optimizer, [variable(np.ones((3, 2)), name="embeddings")], xla=False)([rows])
    assert frames[-1].count("apply") == 1
    assert len(frames[-1]) < 20, " ".join(frames[-1])


@pytest.mark.parametrize("cls", [SGD, keras.optimizers.SGD])
def test_no_attribute_is_swapped_while_an_update_runs(cls):
    seen = []

    class Looking(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            look = threading.Thread(target=lambda: seen.append(dict(vars(inner))))
            look.start()
            look.join()
            return 0.5

    inner, weight = cls(Looking()), variable([1.0], "kernel")
    optimizer = wrap(NESTED, inner)
    optimizer.apply([tensor([1.0])], [weight])
    seen.clear()
    optimizer.apply([tensor([1.0])], [weight])
    assert seen
    assert all(look[name] is value for look in seen for name, value in vars(inner).items())


@pytest.mark.parametrize("cls", [SGD, keras.optimizers.SGD])
def test_the_context_s_clock_makes_the_rate(cls):
    weight, optimizer = variable([0.0], "kernel"), Lookahead(cls(STAIRS))
    optimizer.build([weight])
    context = Context(clock=native.tensor(1))
    outcome = optimizer._stage.step([(tensor([1.0]), weight)], context)
    assert outcome.is_update
    assert_identical([weight, optimizer.learning_rate], [[-0.5], 0.5])


def test_what_a_foreign_optimizer_notes_in_python_is_kept():
    class Counting(keras.optimizers.Optimizer):
        steps = 0

        def update_step(self, gradient, variable, learning_rate):
            self.steps += 1

    optimizer, weight = EpochClock(Counting(STAIRS)), variable([0.0])
    for _ in range(2):
        optimizer.apply([tensor([1.0])], [weight])
    assert optimizer.inner_optimizer.steps == 2


class OverridesApply(SGD):
    def apply(self, grads, trainable_variables=None):
        super().apply([2 * gradient for gradient in grads], trainable_variables)


class OverridesApplyPairs(SGD):
    def apply_pairs(self, pairs):
        super().apply_pairs([(2 * gradient, v) for gradient, v in pairs])


class OverridesRate(SGD):
    @property
    def learning_rate(self):
        return 2 * super().learning_rate


class OverridesInWrapper(MovingAverage):
    def apply_pairs(self, pairs):
        self.apply_inner([(2 * gradient, v) for gradient, v in self.with_table_rows(pairs)])


class OverridesAveragingStep(MovingAverage):
    def step_and_average(self, pairs):
        super().step_and_average([(2 * gradient, v) for gradient, v in pairs])


class ForeignWrapper(keras.optimizers.Optimizer):
    def __init__(self, inner):
        super().__init__(0.0)
        self.inner_optimizer = inner

    def build(self, variables):
        super().build(variables)
        self.inner_optimizer.build(variables)

    def update_step(self, gradient, variable, learning_rate):
        self.inner_optimizer.apply([2 * gradient], [variable])


@pytest.mark.parametrize(
    "make",
    [
        *(OverridesApply, OverridesApplyPairs, OverridesRate),
        lambda rate: OverridesInWrapper(SGD(rate)),
        lambda rate: OverridesAveragingStep(keras.optimizers.SGD(rate)),
        lambda rate: ForeignWrapper(SGD(rate)),
        lambda rate: ForeignWrapper(keras.optimizers.SGD(rate)),
    ],
)
def test_a_released_hook_still_runs_and_sees_the_clock_above(make):
    weight, optimizer = variable([0.0], "kernel"), EpochClock(make(STAIRS), steps_per_epoch=2)
    for _ in range(3):
        optimizer.apply([tensor([1.0])], [weight])
    assert_identical([weight], [[-5.0]])


def test_overridden_quiet_tables_and_settle_are_asked():
    class Restless(SGD):
        settled = 0

        def quiet_tables(self):
            return super().quiet_tables()[:0]

        def settle(self):
            self.settled += 1

    table, optimizer = variable([[1.0]]), MovingAverage(Restless(lazy=True))
    optimizer.build([table])
    optimizer.swap_weights()
    assert (optimizer.lazily_averaged(), optimizer.inner_optimizer.settled) == ([], 1)
    plain = SGD(lazy=True)
    plain.build([table])
    assert (plain.quiet_tables(), plain.position(table)) == ([table], 0)


@pytest.mark.parametrize("cls", [SGD, keras.optimizers.SGD])
def test_rate_scope_shows_the_epoch_to_the_inner_optimizer(cls):
    optimizer = EpochClock(cls(STAIRS))
    optimizer.epochs = 2
    with optimizer.rate_scope():
        within = optimizer.inner_optimizer.learning_rate
    assert_identical([within, optimizer.inner_optimizer.learning_rate], [0.25, 1.0])


def test_a_rule_may_name_its_arguments_like_released_hooks():
    class Named(RuleOptimizer):
        def __init__(self, start, position, settle):
            super().__init__(1.0)
            self.start, self.position, self.settle = start, position, settle

        def rule(self, gradient, weight, state, step):
            return weight + self.start + self.position + self.settle, state

    weight, optimizer = variable([0.0]), Lookahead(MovingAverage(Named(1, 2, 5)), 1)
    optimizer.apply([tensor([1.0])], [weight])
    assert_identical([weight], [[4.0]])


@pytest.mark.parametrize("options", [{}, {"jit_compile": True}, {"lazy": True}], ids=str)
def test_a_misspelt_slot_is_an_error_before_any_write(options):
    class Misspelt(RuleOptimizer):
        def slots(self):
            return {"momentum": 0.0}

        def rule(self, gradient, weight, state, step):
            return weight - gradient, {"momentun": gradient}

    weight, optimizer = variable([[1.0, 2.0]]), Misspelt(1.0, **options)
    with pytest.raises(ValueError, match=r"Misspelt.rule.*\['momentum'\]. Received: \['momentun"):
        optimizer.apply([tensor([[1.0, 1.0]])], [weight])
    assert_identical([weight, optimizer.iterations], [[[1.0, 2.0]], 0])


@pytest.mark.parametrize("is_sparse", [True, False])
def test_a_survey_of_a_lazy_table_sees_its_touched_rows(is_sparse):
    class Surveying(RuleOptimizer):
        def slots(self):
            return {"ones": 1.0}

        def survey(self, gradient, state, step):
            return {"mass": native.total(gradient), "entries": native.total(state["ones"])}

        def rule(self, gradient, weight, state, step):
            return weight + step.shared["mass"] / step.shared["entries"], state

    table = variable(np.zeros((3, 2)))
    rows = talweg.Rows(native.tensor(np.array([1, 1], "int32")), tensor([[1, 2], [3, 4]]))
    gradient = rows if is_sparse else tensor([[0, 0], [4, 6], [0, 0]])
    compiled_apply(Surveying(1.0, lazy=True), [table])([gradient])
    assert_close([table], [[[0, 0], [5, 5], [0, 0]]])
