"""Kernels against the plain path, and the cases in which none may run."""

import keras
import numpy as np
import pytest
from keras import ops

from support.arrays import BACKEND, assert_close, assert_identical, snapshot, tensor, variable
from support.arrays import compiled_apply as compiled
from support.catalogue import ELEMENT_WISE, cases, in_full, wrap
from support.models import fit, small_model
from support.raw_kernels import HAS_KERNELS
from talweg import Rows, optimizers
from talweg.engine import RuleOptimizer, Slot, native
from talweg.kernels import library

pytestmark = [
    pytest.mark.cpu,
    pytest.mark.skipif(not HAS_KERNELS, reason="a stack without the extra `fast`"),
]


def paths(optimizer):
    return [each.path for each in optimizer.table_paths()]


def random_rows(generator, shape, count, has_nan=False):
    """With repeats, a row that sums to zero, and ids that name no row where that is no error."""
    ids, values = generator.integers(0, shape[0], count), generator.normal(size=(count, *shape[1:]))
    if count > 5:
        ids[ids == 0] = 1
        ids[:2], values[1] = 0, -values[0]
        if BACKEND != "torch":
            ids[2:5] = -1, shape[0], 2**31 - 1
        values[5:6] *= np.nan if has_nan else 1
    return Rows(tensor(ids, "int32"), tensor(values))


def outcome(optimizer, shapes, counts=(12, 12, 12), has_nan=False, **table_arguments):
    generator = np.random.default_rng(0)
    tables = [variable(generator.normal(size=shape), **table_arguments) for shape in shapes]
    apply = compiled(optimizer, tables, xla=False)
    for count in counts:
        apply([random_rows(generator, shape, count, has_nan) for shape in shapes])
    # The log of accumulated rows lists them in any order.
    return snapshot(v for v in tables + optimizer.variables if not v.name.endswith("touched"))


def assert_same_as_plain(make, shapes=((7, 11),), path="kernel", **arguments):
    optimizer, plain = make(jit_compile="auto"), make(jit_compile=False)
    results = [outcome(each, shapes, **arguments) for each in (optimizer, plain)]
    assert paths(optimizer) == [path] * len(shapes), optimizer.table_paths()
    assert paths(plain) == ["rows"] * len(shapes)
    for actual, expected in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, 2e-5, 2e-6, equal_nan="has_nan" in arguments)
    return optimizer


KERNEL_RULES = {name: make for name, make in ELEMENT_WISE.items() if "cautious" not in name}


@pytest.mark.parametrize(
    "make",
    [
        pytest.param(
            make, id=name, marks=[pytest.mark.stack] if name == "Adam" else pytest.mark.full
        )
        for name, make in KERNEL_RULES.items()
    ],
)
def test_every_element_wise_rule_gets_a_kernel(make):
    assert_same_as_plain(lambda **options: make(lazy=True, weight_decay=0.125, **options))


@pytest.mark.in_turn
@pytest.mark.parametrize("seed", [0, *map(in_full, range(1, 16))])
def test_random_rules_options_and_shapes(seed):
    generator = np.random.default_rng(seed)

    def pick(*choices):
        return choices[generator.integers(len(choices))]

    name = pick(*KERNEL_RULES)
    options = pick({}, {"clipnorm": 1.0}, {"global_clipnorm": 1.0}, {"loss_scale_factor": 4.0})
    if name in ("Adam", "AdamW", "Adagrad"):
        options["rowwise"] = True
    if name == "AdamWeightDecay":
        options = {}
    shapes = [(9, int(generator.integers(1, 258))), pick((8,), (6, 1), (5, 2, 3))]
    counts, has_nan = (14, 0, 14), {"has_nan": True} if seed % 3 == 1 else {}
    assert_same_as_plain(
        lambda **more: KERNEL_RULES[name](lazy=True, **options, **more),
        shapes,
        counts=counts,
        **has_nan,
    )


STACKS = {
    "rowwise": lambda **o: optimizers.Adam(0.1, amsgrad=True, lazy=True, rowwise=True, **o),
    "accumulated": lambda **o: optimizers.LazyAdam(0.1, gradient_accumulation_steps=2, **o),
    "scaled": lambda **o: wrap("LossScaleOptimizer-SkipNonFinite", optimizers.LazyAdam(0.1, **o)),
    "ema": lambda **o: optimizers.ExponentialMovingAverage(optimizers.LazyAdam(0.1, **o), **o),
    "swa": lambda **o: optimizers.SWA(optimizers.LazyAdam(0.1, clipnorm=1.0, **o), 0, 2, **o),
    "parts": lambda **o: optimizers.Partition({"emb": optimizers.LazyAdam(0.1, **o)}, "sgd"),
}


@pytest.mark.in_turn
@pytest.mark.stack
@pytest.mark.parametrize("make", cases(STACKS, quick=["swa"]))
def test_wrappers_and_options(make, monkeypatch):
    monkeypatch.setattr("talweg._core.notices.LARGE_TABLE_SIZE", 1)  # so that rows are logged
    assert_same_as_plain(make, [(70, 3), (50, 17)], counts=[12] * 4)


class Custom(RuleOptimizer):
    def __init__(self, change, learning_rate=0.25, **options):
        super().__init__(learning_rate, lazy=True, **options)
        self.change = change

    def slots(self):
        return {"last": 0.5}

    def rule(self, gradient, weight, state, step):
        change = self.change(gradient, state["last"], step)
        return weight - step.learning_rate * change, {"last": weight}


def by_keras_ops(g, last, step):
    soft = ops.tanh(g) + ops.sigmoid(last) * ops.log(1 + ops.square(g)) - ops.exp(-ops.abs(g))
    scale = ops.rsqrt(ops.mean(g**2, axis=1, keepdims=True) + 1) / step.number
    chosen = ops.where((g > 0) & ~(last >= 0.25), ops.clip(g, -0.5, 1), ops.power(2.0, g))
    return soft * scale + chosen + ops.cast(g != last, "float32") * ops.ones_like(g)


def by_native(g, last, step):
    waves = native.cos(g) + native.floor(last) + native.expm1(g) - native.log1p(native.absolute(g))
    return native.blend(waves, 1 - g**3, step.bias_correction(0.5))


@pytest.mark.stack
@pytest.mark.parametrize("change", [by_keras_ops, by_native])
def test_a_rule_of_the_user_s_own(change):
    assert_same_as_plain(lambda **options: Custom(change, **options))


NOT_ROW_WISE = {
    "sums over several rows": lambda g, last, step: g / (1 + native.total(g * g)),
    "uses": lambda g, last, step: ops.flip(g, 1),
    "step.updates": lambda g, last, step: g * native.cast_like(step.updates, g),
    "not among its arguments": lambda g, last, step: g * tensor(np.arange(11)),
    "depends on the number of rows": lambda g, last, step: g / (g.shape[0] == 6 or 2),
    "computes in int32": lambda g, last, step: native.cast_like(native.tensor(g, "int32"), g),
}


@pytest.mark.parametrize(
    "reason", cases(list(NOT_ROW_WISE), quick=["sums over several rows", "step.updates"])
)
def test_what_a_trace_cannot_prove_takes_the_plain_path(reason):
    optimizer = assert_same_as_plain(lambda **o: Custom(NOT_ROW_WISE[reason], **o), path="rows")
    assert reason in optimizer.table_paths()[0].reason


@pytest.mark.backend("torch", "tensorflow")  # a jitted function has such a variable built in
def test_a_variable_that_the_rule_reads_stays_live():
    factor, table = keras.Variable(1.0), variable([[0.0]])
    optimizer = Custom(lambda g, last, step: g * factor.value, learning_rate=1.0)
    apply = compiled(optimizer, [table], xla=False)
    for value in (1.0, 10.0):
        factor.assign(value)
        apply([Rows(tensor([0], "int32"), tensor([[1.0]]))])
    assert_identical([table], [[[-11.0]]])


@pytest.mark.full
def test_state_of_another_shape_takes_the_plain_path():
    class Halved(Custom):
        def slots_of(self, variable, traits):
            return {"last": Slot(shape=(variable.shape[0], 2))}

        def rule(self, gradient, weight, state, step):
            return weight - gradient, {"last": state["last"] + 1}

    assert_same_as_plain(lambda **options: Halved(None, **options), path="rows")


@pytest.mark.backend("torch", "tensorflow")
def test_changed_settings_reach_an_eager_kernel():
    table, optimizer = variable([[0.0]]), optimizers.SGD(1.0, 0.5, lazy=True)
    expected = velocity = 0.0
    for step in range(12):
        optimizer.momentum = momentum = 0.5 + step / 32
        optimizer.apply([Rows([0], [[1.0]])], [table])
        velocity = momentum * velocity - 1
        expected += velocity
        assert paths(optimizer) == ["kernel"]
    assert_close([table], [[[expected]]])


def test_each_path_has_its_reason(monkeypatch):
    def path_and_reason(optimizer, dtype="float32"):
        table = variable(np.ones((3, 2)), dtype=dtype)
        apply = compiled(optimizer, [table], xla=False)
        assert optimizer.table_paths()[0].path in ("unknown", "whole")
        apply([Rows(tensor([1], "int32"), tensor([[1.0, 2.0]]))])
        ((known, path, reason),) = optimizer.table_paths()
        assert known is table
        return f"{path}: {reason}"

    assert path_and_reason(optimizers.LazyAdam()) == "kernel: None"
    assert path_and_reason(optimizers.LazyAdam(), "float16").endswith("and it is float16")
    assert path_and_reason(optimizers.LazyAdam(state_dtype="bfloat16")) == "kernel: None"
    assert path_and_reason(optimizers.LazyAdam(cautious=True)).startswith("rows: `cautious`")
    assert path_and_reason(wrap("Lookahead", optimizers.LazyAdam())).startswith(
        "whole: each of Look"
    )
    monkeypatch.setattr(library.metadata, "version", lambda name: "0.43.0")
    monkeypatch.setattr(library, "why_unavailable", library.why_unavailable.__wrapped__)
    assert path_and_reason(optimizers.LazyAdam()).startswith("rows: llvmlite 0.43.0 is older")


@pytest.mark.backend("jax")
def test_an_unknown_interface_of_xla_s_is_refused(monkeypatch):
    from talweg.backend.jax import versions

    monkeypatch.setattr(versions, "foreign_interface", lambda: (1, 0))
    model = small_model(optimizers.LazyAdam())
    fit(model)
    assert "version 1.0 of XLA's interface" in model.optimizer.table_paths()[0].reason


@pytest.mark.stack
@pytest.mark.backend("jax", "tensorflow")  # on torch, an update is seen through every view
@pytest.mark.parametrize("is_compiled", [True, False])
def test_a_tensor_that_was_read_before_never_changes(is_compiled):
    table, optimizer = variable(np.ones((300, 4))), optimizers.LazyAdam(0.5)
    apply = compiled(optimizer, [table], xla=False)
    kept = []
    for _ in range(3):
        tensors = list(map(native.read, (table, *optimizer.variables)))
        kept += [(x, np.array(x)) for x in (*tensors, *map(np.asarray, tensors))]
        rows = Rows(tensor([1], "int32"), tensor(np.ones((1, 4))))
        apply([rows]) if is_compiled else optimizer.apply([rows])
    assert_close([table[1]], [[-0.5] * 4], atol=1e-4)
    assert_identical(*zip(*kept, strict=True))


@pytest.mark.backend("tensorflow")
def test_what_is_read_around_a_kernel_in_one_graph():
    import tensorflow as tf

    table, optimizer = variable(np.ones((5000, 64))), optimizers.SGD(1.0, lazy=True)
    optimizer.build([table])

    @tf.function(autograph=False)
    def step():
        before = tf.convert_to_tensor(table)
        optimizer.apply([Rows(tf.range(5000), tf.ones((5000, 64)))])
        return before, tf.reduce_max(table)

    for count in range(20):
        before, after = step()
        assert set(np.unique(before)) == {1 - count}
        assert float(after) == -count


@pytest.mark.backend("torch")
def test_torch_s_views_gaps_and_versions():
    table, optimizer = variable([[1.0, 1.0], [2.0, 2.0]]), optimizers.SGD(1.0, lazy=True)
    loss = (table.value * table.value).sum()
    optimizer.apply([Rows([1, 0], table.value.detach())], [table])  # a view of what is written
    assert_identical([table], [[[-1, -1], [1, 1]]])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    wide = tensor([[1, 2, 3, 4], [5, 6, 7, 8]])
    for values in (wide[:, 1:3], wide[:, ::2], wide[:1, :2].expand(2, 2), wide[:, :2].T):
        expected = snapshot([table])[0] - values.numpy()
        optimizer.apply([Rows(tensor([0, 9, 1, 9], "int32")[::2], values)], [table])
        assert_identical([table], [expected])
    assert paths(optimizer) == ["kernel"]
