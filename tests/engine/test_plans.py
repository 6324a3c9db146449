"""Whatever is traced or compiled follows each assignment, and no path depends on earlier steps."""

import keras
import numpy as np
import pytest

import talweg
from support.arrays import (
    BACKEND,
    ON_CPU,
    assert_close,
    assert_identical,
    compiled_apply,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import in_full
from support.models import fit, small_model
from talweg import Rows, optimizers
from talweg.engine import RuleOptimizer, native
from talweg.optimizers import SGD, Adam, LazyAdam, MovingAverage


class Geared(RuleOptimizer):
    by_class = 1.0

    def __init__(self, **options):
        super().__init__(1.0, **options)
        self._gain, self._gains, self.public = 1.0, [1.0], 1.0
        self._in_closure, self._read = 1.0, lambda: self._in_closure

    def rule(self, gradient, weight, state, step):
        gain = self._gain * self._gains[0] * self.public * self.by_class * self._read()
        return weight - gain * gradient, state


ASSIGNMENTS = {"_gain": 10.0, "_gains": [10.0], "public": 10.0, "by_class": 10, "_in_closure": 10.0}
PATHS = {
    "kernel": ({"lazy": True}, lambda: Rows(tensor([0], "int32"), tensor([[1.0]]))),
    "fused": ({"jit_compile": True}, lambda: tensor([[1.0]])),
}


@pytest.mark.parametrize("path", PATHS)
def test_an_assigned_attribute_reaches_an_eager_update(path):
    options, gradient = PATHS[path]
    weight, optimizer = variable([[0.0]]), Geared(**options)
    optimizer.apply([gradient()], [weight])
    for name, value in ASSIGNMENTS.items():
        setattr(optimizer, name, value)
        optimizer.apply([gradient()], [weight])
    optimizer._gains[0] = 0.0
    optimizer.apply([gradient()], [weight])
    assert_identical([weight], [[[-111_111.0]]])


def applied_after_a_change(optimizer, weight, apply, gradient):
    if BACKEND == "tensorflow":
        with pytest.raises(ValueError, match=r"before `\S+=\S+` was set.*`model.compile` again"):
            apply([gradient])
        apply = compiled_apply(optimizer, [weight], xla=False)
    apply([gradient])


@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.parametrize("name", ASSIGNMENTS)
def test_an_assigned_attribute_reaches_a_compiled_step(name):
    weight, optimizer = variable([[0.0]]), MovingAverage(Geared())
    apply = compiled_apply(optimizer, [weight], xla=False)
    apply([tensor([[1.0]])])
    setattr(optimizer.inner_optimizer, name, ASSIGNMENTS[name])
    applied_after_a_change(optimizer, weight, apply, tensor([[1.0]]))
    assert_identical([weight], [[[-11.0]]])


@pytest.mark.backend("jax", "tensorflow")
def test_an_attribute_that_no_update_reads_outdates_nothing():
    class Counting(Geared):
        calls = 0

        def prepare(self, scalars, step):
            self.calls += 1
            return {}

    weight, optimizer = variable([[0.0]]), Counting()
    apply = compiled_apply(optimizer, [weight], xla=False)
    for step in range(3):
        optimizer.note, optimizer._gain = step, 1.0
        apply([tensor([[1.0]])])
    assert (len(apply.traces), optimizer.calls) == (1, 1)
    assert_identical([weight], [[[-3.0]]])


def test_an_attribute_that_an_average_reads():
    class Leaning(optimizers.AveragedOptimizerWrapper):
        _share = 0.5

        def average_op(self, weight, average, step):
            return average + (weight - average) * self._share

    weight, optimizer = variable([0.0], "kernel"), Leaning(SGD(1.0))
    apply = compiled_apply(optimizer, [weight], xla=False)
    apply([tensor([1.0])])
    optimizer._share = 1.0
    applied_after_a_change(optimizer, weight, apply, tensor([1.0]))
    assert_identical(optimizer.averages(), [[-2.0]])


def test_a_rule_that_reads_the_decay_past_the_engine():
    class Peeking(RuleOptimizer):
        def rule(self, gradient, weight, state, step):
            return weight - self.weight_decay * gradient, state

    table, optimizer = variable([[0.0]]), Peeking(0.0, lazy=True, weight_decay=1.0)
    apply, rows = compiled_apply(optimizer, [table], xla=False), PATHS["kernel"][1]()
    apply([rows])
    for decay in (10.0, 100.0):
        optimizer.weight_decay = decay
        applied_after_a_change(optimizer, table, apply, rows)
    assert_identical([table], [[[-111.0]]])


@pytest.mark.backend("torch")  # whose `fit` plans as it goes
@pytest.mark.cpu
def test_a_run_that_changes_a_setting_each_epoch_resumes_on_the_same_path(tmp_path, monkeypatch):
    runners, fuse = [], native.fuse
    monkeypatch.setattr(native, "fuse", lambda job: runners.append(fuse(job)) or runners[-1])

    def trained(epochs, load=None, **arguments):
        def change(epoch, logs):
            model.optimizer.beta_1 = 0.5 + epoch / 32

        layers = [keras.layers.Dense(4, kernel_initializer="identity") for _ in range(2)]
        table = keras.layers.Embedding(40, 4, "ones")
        model = keras.Sequential([keras.Input((3,), dtype="int32"), table, *layers])
        model.compile(LazyAdam(0.125), lambda y, x: (x[:, 0, :1] - y) ** 2)
        if load:
            model.load_weights(load)
        callback = keras.callbacks.LambdaCallback(on_epoch_begin=change)
        fit(model, 8, epochs=epochs, callbacks=[callback], **arguments)
        return model

    whole = trained(12)
    assert [path.path for path in whole.optimizer.table_paths()] == ["kernel"]
    assert len(runners) == 12
    assert all(runners)
    trained(10).save_weights(path := tmp_path / "run.weights.h5")
    assert_identical(trained(12, path, initial_epoch=10).weights, whole.weights)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "turns", [[[0, 1, 2, 3], [4, 5, 6, 7]], [[0, 1, 2, 3, 4], [3, 4, 5, 6, 7]]]
)
def test_sets_of_weights_that_take_turns_keep_their_state_and_averages(turns):
    """On torch a plan moves state into a buffer of its own, from which another may take it."""
    weights = [variable([0.0, 0.0], f"w{place}") for place in range(8)]
    jit_compile = BACKEND != "torch"
    inner = SGD(1.0, 0.5, jit_compile=jit_compile)
    optimizer = MovingAverage(inner, 0.5, jit_compile=jit_compile)
    expected, velocities, averages = np.zeros((3, 8, 2))
    for turn in turns * 3:
        gradients = [tensor([1.0, place]) if place in turn else None for place in range(8)]
        optimizer.apply(gradients, weights)
        velocities[turn] = 0.5 * velocities[turn] - [[1.0, place] for place in turn]
        expected[turn] += velocities[turn]
        averages = (averages + expected) / 2
    assert_close([*weights, *optimizer.averages()], [*expected, *averages])


@pytest.mark.parametrize(
    "make",
    [
        lambda: LazyAdam(gradient_accumulation_steps=2),
        in_full(lambda: optimizers.Partition({}, LazyAdam(), gradient_accumulation_steps=2)),
    ],
    ids=["rule", "partition"],
)
@pytest.mark.parametrize("rows", [40, in_full(130_000)])
def test_the_path_is_known_under_accumulation(make, rows):
    model = small_model(make(), rows=rows)
    fit(model)
    assert [each.path for each in model.optimizer.table_paths()] == ["kernel" if ON_CPU else "rows"]


@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.full
def test_compiling_at_every_eager_step_is_pointed_out():
    weight, optimizer = variable([0.0], "kernel"), Adam(jit_compile=True)

    def cycle():
        for step in range(9):
            optimizer.beta_1 = 0.5 + step / 32
            optimizer.apply([tensor([1.0])], [weight])

    with pytest.warns(talweg.TalwegWarning, match="compiled anew.*`jit_compile=False`"):
        cycle()


@pytest.mark.backend("torch")
@pytest.mark.cpu
@pytest.mark.full
def test_torch_compiles_a_rule_once_whatever_its_settings_are(monkeypatch):
    from torch import _inductor

    monkeypatch.setattr("talweg.backend.torch.dense_kernel.runner_for", lambda job: None)
    monkeypatch.setattr("talweg.backend.torch.compiling._kernels", {})

    def trained(jit_compile):
        weight, optimizer = variable([1.0, 2.0], "kernel"), Adam(0.125, jit_compile=jit_compile)
        for step in range(4):
            optimizer.beta_1, optimizer.epsilon = 0.3 + step / 8, 0.1**step
            optimizer.apply([tensor([1.0, -step])], [weight])
        return snapshot([weight, *optimizer.variables])

    graphs, compile_graph = [], _inductor.compile
    monkeypatch.setattr(_inductor, "compile", lambda *a: graphs.append(a) or compile_graph(*a))
    assert_close(trained(True), trained(False))
    assert len(graphs) == 1
