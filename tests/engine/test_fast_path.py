"""Where the fast path is taken, where it is not, and that both give the same numbers."""

import re
import warnings

import keras
import numpy as np
import pytest

from support.arrays import BACKEND, assert_close, snapshot, tensor, variable
from support.catalogue import ELEMENT_WISE, each_in_full, in_full, wrap
from support.models import Fixed, data, fit, small_model
from talweg import Rows, SlowPathWarning
from talweg.layers import SparseEmbedding
from talweg.optimizers import LazyAdam

LARGE = 125_000
ROW_COST_WRAPPERS = (
    "LossScaleOptimizer-SkipNonFinite-MovingAverage-Transformed-Monitored-EpochClock"
)
COMPILATIONS = [True] if BACKEND == "jax" else [False, in_full(True)]


class Spy(LazyAdam):
    """Notes whether its rule ever saw a whole table."""

    saw_whole_table = False

    def rule(self, gradient, weight, state, step):
        self.saw_whole_table |= weight.shape[0] == LARGE
        return super().rule(gradient, weight, state, step)


class Twice(keras.Model):
    """Looks up ids of rank 3 and of rank 1, and perhaps uses the table in another way."""

    def __init__(self, layer, tied=False, **arguments):
        super().__init__()
        self.table = layer(LARGE, 4, embeddings_initializer=Fixed(), **arguments)
        self.tied = tied

    def call(self, ids):
        vectors = keras.ops.sum(self.table(ids[:, None, :]), (1, 2)) * self.table(ids[:, 0])
        if self.tied:
            vectors = keras.ops.matmul(vectors, keras.ops.transpose(self.table.embeddings[32:36]))
        return keras.ops.sum(vectors, 1, keepdims=True)


def train_twice(optimizer, layer=SparseEmbedding, jit_compile="auto", **arguments):
    model = Twice(layer, **arguments)
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return fit(model, size=10)  # the last batch is short


def by_dense_gradients(**arguments):
    """The reference: the stock layer, with its gradient made dense before talweg sees it."""

    class Densifying(LazyAdam):
        def apply(self, grads, trainable_variables=None):
            if BACKEND == "tensorflow":
                import tensorflow as tf

                grads = [tf.convert_to_tensor(g) for g in grads]
            elif BACKEND == "torch":
                grads = [g.to_dense() for g in grads]
            super().apply([g * 1.0 for g in grads], trainable_variables)

    with pytest.warns(SlowPathWarning):
        return train_twice(Densifying(0.1), keras.layers.Embedding, **arguments)


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", COMPILATIONS)
def test_a_layer_called_twice_stays_on_the_fast_path(jit_compile):
    optimizer = Spy(0.1)
    assert_close(train_twice(optimizer, jit_compile=jit_compile), by_dense_gradients())
    assert not optimizer.saw_whole_table


@pytest.mark.backend("torch")
@pytest.mark.full
def test_with_the_real_torch_compiler():
    import torch

    torch.compiler.reset()
    optimizer = Spy(0.1)
    compiled = fit(small_model(optimizer, rows=LARGE, jit_compile=True))
    assert_close(compiled, fit(small_model(LazyAdam(0.1), rows=LARGE)))
    assert not optimizer.saw_whole_table


@pytest.mark.parametrize(
    "options",
    [{"clipnorm": 1.0, "weight_decay": 0.1}, {"global_clipnorm": 1.0, "loss_scale_factor": 8.0}],
    ids="+".join,
)
@pytest.mark.full("tensorflow")
def test_options_that_keep_the_fast_path(options):
    optimizer = Spy(**options)
    fit(small_model(optimizer, rows=LARGE, steps_per_execution=2))
    assert not optimizer.saw_whole_table


@pytest.mark.usefixtures("quick_compiler")
@pytest.mark.parametrize("jit_compile", COMPILATIONS)
@pytest.mark.parametrize("use", [{"tied": True}, {"embeddings_regularizer": "l2"}], ids="".join)
@pytest.mark.full("tensorflow")
def test_other_uses_of_a_table_lose_no_gradient(use, jit_compile):
    with pytest.warns(SlowPathWarning, match="tied weights|activity_regularizer") as caught:
        weights = train_twice(LazyAdam(0.1), jit_compile=jit_compile, **use)
    assert sum(w.category is SlowPathWarning for w in caught) == 1
    assert_close(weights, by_dense_gradients(**use), atol=1e-5)
    # No batch looks these rows up.
    assert np.all(weights[0][32:36] != snapshot([Fixed()((36, 4))])[0][32:])


def test_use_ema_warns():
    with pytest.warns(SlowPathWarning, match=r"all of its 125,000 rows.*use_ema"):
        fit(small_model(LazyAdam(use_ema=True), rows=LARGE))


def test_accumulation_stays_on_the_fast_path():
    accumulated = fit(small_model(LazyAdam(0.1, gradient_accumulation_steps=3), rows=LARGE))
    assert_close(accumulated, fit(small_model(LazyAdam(0.1), rows=LARGE), batch_size=12), atol=1e-5)


def test_the_loss_scale_optimizer_of_keras_warns():
    with pytest.warns(SlowPathWarning, match="LossScaleOptimizer"):
        fit(small_model(keras.optimizers.LossScaleOptimizer(LazyAdam()), rows=LARGE))


@pytest.mark.backend("jax")
@pytest.mark.parametrize(
    "names",
    [
        "",
        *map(in_full, ["SWA", "ExponentialMovingAverage", "LossScaleOptimizer"]),
        ROW_COST_WRAPPERS,
    ],
)
@pytest.mark.stack
def test_xla_keeps_no_table_sized_temporary(names):
    import jax

    optimizer = LazyAdam(global_clipnorm=1.0, weight_decay=0.1)
    model = small_model(
        wrap(names, optimizer) if names else optimizer, keras.layers.Embedding, LARGE
    )
    fit(model)
    groups = (model.trainable_variables, [], model.optimizer.variables, model.metrics_variables)
    state = tuple([v.value for v in group] for group in groups)
    step = jax.jit(model.train_step, donate_argnums=0).lower(state, data(4)).compile()
    assert step.memory_analysis().temp_size_in_bytes < LARGE  # under a byte a row


def compiled_text(optimizer, table):
    """XLA's program for one update of `table` by rows."""
    optimizer.build([table])
    rows = Rows(tensor(np.arange(12), "int32"), tensor(np.ones((12, 4)), table.dtype))
    if BACKEND == "jax":
        import jax

        step = jax.jit(lambda w, s, g: optimizer.stateless_apply(s, [g], w), donate_argnums=(0, 1))
        state = [v.value for v in optimizer.variables]
        return step.lower([table.value], state, rows).compile().as_text()
    import tensorflow as tf

    step = tf.function(lambda g: optimizer.apply([g], [table]), jit_compile=True, autograph=False)
    return step.experimental_get_compiler_ir(rows)(stage="optimized_hlo")


@pytest.mark.in_turn
@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.stack
@each_in_full({name: ELEMENT_WISE[name] for name in ELEMENT_WISE if "Epoch" not in name}, ["Adan"])
def test_xla_neither_copies_nor_widens_any_rule_s_state(make):
    text = compiled_text(make(lazy=True, state_dtype="bfloat16"), variable(np.zeros((LARGE, 4))))
    table_sized = set(re.findall(rf"= \w+\[{LARGE}[,\]]\S* ([\w-]+)\(", text))
    assert "parameter" in table_sized
    assert not table_sized & {"copy", "convert"}


@pytest.mark.stack
@pytest.mark.backend("jax", "tensorflow")
@pytest.mark.parametrize("jit_compile", [False, "auto"])
def test_a_bfloat16_table_warns_just_where_xla_widens_it(jit_compile):
    table = variable(np.zeros((LARGE, 4)), dtype="bfloat16")
    with warnings.catch_warnings(record=True, action="always") as caught:
        text = compiled_text(LazyAdam(jit_compile=jit_compile), table)
    has_warned = any("mixed_bfloat16" in str(warning.message) for warning in caught)
    assert has_warned == bool(re.search(rf"f32\[{LARGE},4\]\S* convert\(", text))


@pytest.mark.backend("torch")
def test_a_torch_loop_gets_sparse_gradients_only_after_scale_loss():
    model = small_model(LazyAdam())
    model.optimizer.build(model.trainable_variables)
    for scale, is_sparse in [(model.optimizer.scale_loss, True), (lambda loss: loss, False)]:
        model.zero_grad()
        scale(model(data()[0]).sum()).backward()
        assert model.trainable_variables[0].value.grad.is_sparse == is_sparse


@pytest.mark.parametrize("jit_compile", COMPILATIONS[: 1 if BACKEND == "torch" else 2])
@pytest.mark.usefixtures("mixed_float16")
@pytest.mark.stack
def test_wrappers_that_keep_the_fast_path(jit_compile):
    spy = Spy()
    model = small_model(wrap(ROW_COST_WRAPPERS, spy), rows=LARGE, jit_compile=jit_compile)
    fit(model, size=40)
    assert int(spy.iterations) > 0
    assert not spy.saw_whole_table


@pytest.mark.parametrize("names", ["Lookahead", "LatestAverage"])
def test_table_sized_wrappers_warn(names):
    with pytest.warns(SlowPathWarning, match=names):
        fit(small_model(wrap(names, LazyAdam()), rows=LARGE))
