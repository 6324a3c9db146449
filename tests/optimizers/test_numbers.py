"""The same numbers as Keras and as NumPy, on every path."""

import inspect
import operator

import keras
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import talweg
from support.arguments import ARGUMENTS, other_values
from support.arrays import (
    BACKEND,
    assert_close,
    assert_identical,
    compiled_apply,
    dense,
    snapshot,
    tensor,
    variable,
)
from support.catalogue import (
    ALL,
    ALL_UNDER_FIT,
    ELEMENT_WISE,
    EXPORTED,
    PRESETS,
    RULES,
    each,
    each_in_full,
)
from support.numpy_rules import MaskedDenseModel
from support.streams import gradients, initial_variables, run

KERAS_NAMES = ("SGD", "Adam", "AdamW", "Adagrad", "RMSprop", "Ftrl", "Lion")
KERAS_TWINS = {
    name: make
    for name, make in RULES.items()
    if name.split("-")[0] in KERAS_NAMES and "rowwise" not in name
}
# The other two are checked against peer libraries instead.
MODELLED = {name: make for name, make in RULES.items() if not name.startswith(("Prodigy", "SOAP"))}
ROW_COST_OPTIONS = [
    {},
    {"weight_decay": 0.25, "clipvalue": 0.5},
    {"clipnorm": 0.75, "loss_scale_factor": 4.0},
    {"global_clipnorm": 1.0},
]
KERAS_OPTIONS = [
    *ROW_COST_OPTIONS,
    {"use_ema": True, "ema_momentum": 0.5, "ema_overwrite_frequency": 3},
    {"gradient_accumulation_steps": 3, "clipnorm": 0.5, "weight_decay": 0.25},
    {"learning_rate": keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)},
]


def model_of(make, weights, **options):
    lazy = not make.func.whole_tensor_need
    return MaskedDenseModel(make.func.__name__, make.keywords | options | {"lazy": lazy}, weights)


@pytest.mark.once
def test_the_catalogue_has_every_optimizer_that_keras_can_load():
    registered = {
        cls
        for cls in keras.saving.get_custom_objects().values()
        if isinstance(cls, type)
        and issubclass(cls, keras.optimizers.Optimizer)
        and cls.__module__.startswith(("talweg.optimizers", "talweg.wrappers"))
        and cls.__module__ != "talweg.optimizers.legacy"  # see the tests of configs
    }
    listed = {type(make()) for make in (ALL | ALL_UNDER_FIT).values()} | set(PRESETS.values())
    assert listed - {keras.optimizers.LossScaleOptimizer} == registered


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("preset", PRESETS.values(), ids=PRESETS)
def test_a_preset_is_its_base_class_made_lazy(preset):
    base = getattr(talweg.optimizers, preset.__name__.removeprefix("Lazy"))
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(preset(name="x")))
    assert type(copy) is preset
    assert copy.get_config() == base(name="x", lazy=True).get_config()
    assert_identical(run(copy, steps=3), run(base(lazy=True), steps=3))


@pytest.mark.once
@pytest.mark.parametrize("name", KERAS_NAMES)
def test_keras_arguments_and_defaults(name):
    theirs = getattr(keras.optimizers, name)
    assert EXPORTED[name](name="x").get_config().items() >= theirs(name="x").get_config().items()
    ours = inspect.signature(EXPORTED[name].__init__).parameters.values()
    positional = [p.name for p in ours if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == list(inspect.signature(theirs.__init__).parameters)[: len(positional)]


@pytest.mark.in_turn
@pytest.mark.parametrize("options", KERAS_OPTIONS, ids="+".join)
@each(KERAS_TWINS)
@pytest.mark.full("jax", "tensorflow")
def test_dense_numbers_and_state_are_those_of_keras(make, options):
    ours = make(**options)
    theirs = getattr(keras.optimizers, make.func.__name__)(**make.keywords | options)
    assert_close(run(ours, "dense"), run(theirs, "dense"), atol=1e-5)
    if "use_ema" not in options:
        assert_close(ours.stored_variables(), theirs.variables, atol=1e-5)


# Five ids a step, so that shapes stay the same; quarters, so that repeated ids can cancel.
row_gradients = st.tuples(
    st.lists(st.integers(0, 5), min_size=5, max_size=5),
    st.lists(st.sampled_from([-1.75, -0.5, 0.0, 0.5, 1.25]), min_size=5, max_size=5),
)


@pytest.mark.in_turn
@each_in_full(MODELLED, quick={"Adam", "Adam-rowwise-cautious", "SGD-momentum"})
@given(
    steps=st.lists(row_gradients, min_size=2, max_size=5), options=st.sampled_from(ROW_COST_OPTIONS)
)
def test_lazy_equals_a_masked_dense_model(make, steps, options):
    optimizer, variables = make(lazy=True, **options), initial_variables()
    model = model_of(make, snapshot(variables), **options)
    for ids, scales in steps:
        values = np.outer(scales, [1.0, 0.0, -0.5])
        bias = np.array(scales[:3]) + 0.125
        optimizer.apply([talweg.Rows(np.array(ids), tensor(values)), tensor(bias)], variables)
        model.apply([dense(ids, values, 6), bias])
    assert_close(variables, model.weights, atol=1e-5)


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_positional_argument_has_its_own_meaning(name):
    arguments = other_values(name)
    model = MaskedDenseModel(name, arguments, snapshot(initial_variables()))
    for step in gradients("dense", steps=7):
        model.apply(snapshot(step))
    assert_close(run(EXPORTED[name](*arguments.values()), "dense"), model.weights, atol=1e-5)


@pytest.mark.parametrize("lazy", [True, False])
@each_in_full(ALL)
@pytest.mark.in_turn
def test_sparse_equals_dense(make, lazy):
    expected = run(make(lazy=lazy, global_clipnorm=1.0), form="dense")
    for form in ["rows"] if BACKEND == "jax" else ["rows", "native"]:  # JAX has no form of its own
        assert_close(run(make(lazy=lazy, global_clipnorm=1.0), form=form), expected)


@pytest.mark.in_turn
@pytest.mark.parametrize("form", ["rows", "dense"])
@each(ELEMENT_WISE)
@pytest.mark.full("jax", "tensorflow")
def test_an_untouched_row_keeps_its_weight_and_state_bit_for_bit(make, form):
    optimizer, variables = make(lazy=True, weight_decay=0.5), initial_variables()
    for number, step in enumerate(gradients(form=form, steps=6), start=1):
        optimizer.apply(step, variables)
        row_shaped = [v for v in variables + optimizer.variables if len(v.shape) == 2]
        if number == 2:  # the last step that touches row 4
            before = snapshot(row_shaped)
    after = snapshot(row_shaped)
    assert_identical([x[4:] for x in after], [x[4:] for x in before])
    moved, held_by_l1 = after[0][:4] != before[0][:4], after[0][:4] == 0
    assert np.all(moved | held_by_l1)
    assert moved.any()


@each({name: make for name, make in RULES.items() if name not in ELEMENT_WISE})
def test_a_whole_tensor_rule_refuses_lazy_with_the_reason(make):
    with pytest.raises(ValueError, match=f"{make.func.__name__} needs .*lazy='table'"):
        make.func(**make.keywords, lazy="table")


@pytest.mark.in_turn
@pytest.mark.backend("jax", "tensorflow")  # torch's compiled kernel is in `test_fusion.py`
@each_in_full(ALL)
def test_compiled_equals_eager_and_is_traced_once(make):
    variables = initial_variables()
    apply = compiled_apply(make(lazy=True, clipnorm=1.0), variables)
    distinct_counts = set()
    for step in gradients(steps=7):
        ids = step[0].indices
        distinct_counts.add(len(set(ids)))
        # The recorded steps differ in length: pad them with zero rows.
        values = np.pad(keras.ops.convert_to_numpy(step[0].values), ((0, 8 - len(ids)), (0, 0)))
        apply([talweg.Rows(tensor(np.resize(ids, 8), "int32"), tensor(values)), step[1]])
    assert len(distinct_counts) > 1
    assert len(apply.traces) == 1
    assert_close(variables, run(make(lazy=True, clipnorm=1.0)))


@pytest.mark.backend("torch")
@each_in_full(ALL)
def test_the_update_stays_out_of_a_caller_s_torch_compile(make):
    import torch

    def record(graph, _):
        operations.extend(node.target for node in graph.graph.nodes if node.op[:4] == "call")
        return graph

    @torch.compile(backend=record)
    def step(gradient, one):
        optimizer.apply(gradient, variables)
        return one + 1

    torch.compiler.reset()
    optimizer, variables, operations = make(lazy=True), initial_variables(), []
    for gradient in gradients(form="dense", steps=7):
        step(gradient, torch.ones(()))
    assert operations == [operator.add]
    assert_identical(variables, run(make(lazy=True), form="dense"))


@pytest.mark.in_turn
@pytest.mark.parametrize(("dtype", "spacing"), [("float16", 2**-10), ("bfloat16", 2**-7)])
@pytest.mark.parametrize("form", ["rows", "dense"])
@each(RULES)
@pytest.mark.full("jax", "tensorflow")
def test_half_precision_weights_round_the_float32_step(make, form, dtype, spacing):
    # The square of this gradient is 0 in float16.
    rows = np.array([[2.0**-14] * 3, [1.0] * 3])
    start = np.full((3, 3), 0.125)
    half, single = variable(start, dtype=dtype), variable(start)
    for table in (half, single):
        gradient = tensor(dense([0, 1], rows, 3), table.dtype)
        if form == "rows":
            gradient = talweg.Rows([0, 1], tensor(rows, table.dtype))
        optimizer = make(learning_rate=0.25, lazy=True, jit_compile=False)  # one path for both
        for _ in range(1 + (make.func is talweg.optimizers.SOAP)):  # its first step moves nothing
            optimizer.apply([gradient], [table])
        assert {v.dtype for v in optimizer.variables if len(v.shape)} <= {"float32"}
    assert keras.backend.standardize_dtype(half.value.dtype) == dtype
    subnormal_spacing = float(ml_dtypes.finfo(dtype).smallest_subnormal)
    # It is one of the two neighbours. `test_half_size.py` shows that each has its fair chance.
    exact = snapshot([single])[0]
    step = np.maximum(spacing * 2.0 ** (np.frexp(exact)[1] - 1), subnormal_spacing)
    assert (np.abs(snapshot([half])[0].astype("float32") - exact) < step).all()
    assert snapshot([half])[0][1, 0] < 0.125


@pytest.mark.usefixtures("float64")
@each(MODELLED)
@pytest.mark.full("jax")
@pytest.mark.filterwarnings("ignore:global_clipnorm=1.1 has no effect")  # in AdamWeightDecay
def test_float64_weights_keep_double_precision(make):
    options = {"weight_decay": 0.1, "global_clipnorm": 1.1}
    optimizer = make(lazy=True, **options)
    model = model_of(make, snapshot(initial_variables("float64")), **options)
    for step in gradients(form="dense", dtype="float64", steps=7):
        model.apply(snapshot(step))
    assert_close(run(optimizer, dtype="float64"), model.weights, atol=1e-12, rtol=0)
