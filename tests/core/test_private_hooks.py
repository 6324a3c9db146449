"""Every private attribute that talweg needs, by name. A failure here means that one has moved."""

import inspect
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import talweg
from support.arrays import BACKEND, native_sparse, variable
from talweg._core import keras_versions
from talweg._core.keras_hooks import keras_private, patches
from talweg._core.keras_hooks.callers import running_fit

pytestmark = pytest.mark.stack
SOURCE = Path(talweg.__file__).parent
OPTIMIZER_HOOKS = {
    "_accumulated_gradients",
    "_apply_weight_decay",
    "_iterations",
    "_learning_rate",
    "_model_variables_moving_average",
    "_track_variable",
    "_trainable_variables",
    "_trainable_variables_indices",
    "_use_weight_decay",
    "_var_key",
    "_variables",
}


@pytest.mark.parametrize("name", sorted(OPTIMIZER_HOOKS))
def test_keras_optimizer(name):
    optimizer = keras.optimizers.SGD(use_ema=True, gradient_accumulation_steps=2)
    optimizer.build([variable([1.0])])
    assert hasattr(optimizer, name)


@pytest.mark.skipif(keras_versions.VERSION < (3, 15), reason="Keras has no MultiOptimizer yet")
def test_keras_multi_optimizer():
    default, weight = keras.optimizers.SGD(), variable([1.0])
    optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(default))
    optimizer.build([weight])
    assert optimizer._optimizer_map(weight) is optimizer._optimizer_map.default_optimizer is default
    assert optimizer._var_to_optimizer_idx == {optimizer._var_key(weight): 0}


def test_keras_nested_layers():
    model = keras.Sequential([keras.layers.TimeDistributed(inner := keras.layers.Dense(1))])
    assert inner in model._flatten_layers()


def test_keras_notes_a_layer_s_rematerialization():
    for mode, expected in (("full", True), ("list_of_layers", True), ("activations", False)):
        with keras.RematScope(mode, layer_names=["named"]):
            assert keras_private.may_be_recomputed(keras.layers.Identity(name="named")) == expected
    assert not keras_private.may_be_recomputed(keras.layers.Identity())


def test_keras_graph():
    inputs, layer = keras.Input((2,)), keras.layers.Dense(1)
    operation, call, place = layer(inputs)._keras_history
    assert (operation, call, place) == (layer, 0, 0)
    assert layer._inbound_nodes[call].input_tensors[0] is inputs
    arguments = layer._inbound_nodes[call].arguments
    assert (arguments.args[0] is inputs, arguments.kwargs) == (True, {})


@pytest.mark.backend("tensorflow")
def test_keras_gives_a_lookup_a_new_table_with_each_vocabulary():
    layer = keras.layers.IntegerLookup(vocabulary=[7])
    first = keras_private.lookup_table(layer)
    layer.set_vocabulary([8])
    tables = first, keras_private.lookup_table(layer)
    assert [[int(x[0]) for x in table.export()] for table in tables] == [[7, 1], [8, 1]]


def test_keras_checkpoint_callback():
    assert callable(keras.callbacks.ModelCheckpoint._save_model)


def test_keras_callback_state():
    checkpoint, swap = keras.callbacks.ModelCheckpoint("a.keras"), keras.callbacks.SwapEMAWeights()
    assert {"_batches_seen_since_last_saving", "_last_batch_seen"} <= vars(checkpoint).keys()
    assert swap._ema_weights_in_model is False


def test_keras_makes_an_epoch_s_logs():
    assert "self._get_metrics_result_or_logs(logs)" in inspect.getsource(keras.Model.fit)


def test_keras_builds_from_a_batch():
    model = keras.Sequential([keras.layers.Dense(1)])
    model.compile("sgd", "mse", metrics=["mae"])
    model._symbolic_build(data_batch=(keras.ops.ones((1, 2)), keras.ops.ones((1, 1))))
    assert (model.built, len(model.metrics_variables)) == (True, 4)
    assert hasattr(model, "_maybe_symbolic_build") or keras.backend.backend() != "tensorflow"


def test_keras_fit_holds_the_length_of_its_data():
    model, seen = keras.Sequential([keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    peek = keras.callbacks.LambdaCallback(on_train_begin=lambda _: seen.append(running_fit(model)))
    x = keras.ops.ones((3, 1))
    model.fit(x, x, batch_size=1, epochs=0, steps_per_epoch=2, callbacks=[peek], verbose=0)
    assert (seen[0].batches_in_data, seen[0].steps_per_epoch, seen[0].validation_freq) == (3, 2, 1)


def test_keras_fit_can_be_told_its_epoch_its_length_and_its_generator():
    model, batch, seen = keras.Sequential([keras.layers.Dense(1)]), (np.ones((1, 1), "f"),) * 2, []
    model.compile("sgd", "mse")

    class Telling(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            keras_private.begin_fit_at(model, 2)
            running_fit(model).expect_batches(3)
            running_fit(model).read_generator_by(lambda: iter([batch] * 4))

        def on_test_begin(self, logs=None):
            seen.append(running_fit(model).is_validating)

        def on_epoch_end(self, epoch, logs=None):
            model.evaluate(*batch, callbacks=[self], verbose=0)

    options = {"epochs": 3, "shuffle": False, "validation_data": batch, "verbose": 0}
    history = model.fit((each for each in [batch]), callbacks=[Telling()], **options)
    assert (history.epoch, int(model.optimizer.iterations), seen) == ([2], 3, [True, False])


@pytest.mark.backend("jax")
def test_jax_s_fit_keeps_the_state_by_these_names():
    model, seen = keras.Sequential([keras.layers.Dense(1)]), []
    model.compile("sgd", "mse")
    peek = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: seen.extend([len(running_fit(model).jax_state), *model._jax_state])
    )
    model.fit(keras.ops.ones((1, 1)), keras.ops.ones((1, 1)), callbacks=[peek], verbose=0)
    kinds = ("trainable", "non_trainable", "optimizer", "metrics")
    assert seen == [4, *(f"{kind}_variables" for kind in kinds)]


def test_keras_hands_a_layer_the_store_of_the_whole_file(tmp_path):
    stores = []

    class Peeking(keras.layers.Layer):
        save_own_variables = load_own_variables = staticmethod(stores.append)

    (layer := Peeking()).build(())
    keras.saving.save_weights(layer, path := str(tmp_path / "a.weights.h5"))
    keras.saving.load_weights(layer, path)
    assert [callable(store.make) and callable(store.get) for store in stores] == [True, True]


@pytest.mark.backend("tensorflow")
def test_tensorflow_s_datasets_show_their_stages():
    import tensorflow as tf

    shuffled = tf.data.Dataset.range(3).shuffle(3, seed=5)
    mapped = shuffled.map(tf.negative, num_parallel_calls=2, deterministic=False)
    assert (mapped._inputs(), mapped._deterministic) == ([shuffled], "false")
    assert 5 in (int(shuffled._seed), int(shuffled._seed2))
    assert len(mapped._functions()) == 1


def test_keras_metric_direction():
    assert keras.metrics.AUC()._direction == "up"


def test_keras_function_arguments():
    assert keras.metrics.CosineSimilarity(axis=0)._fn_kwargs == {"axis": 0}


@pytest.mark.backend("tensorflow")
def test_keras_logits():
    logits = keras.ops.ones(1)
    assert keras.activations.sigmoid(logits)._keras_logits is logits


def test_keras_variable():
    assert variable([1.0])._value is not None


@pytest.mark.backend("jax")  # where models are sharded on every version of Keras
def test_keras_layout():
    assert variable([1.0])._layout is None


def test_keras_scopes_know_the_scope_around_them():
    with keras.StatelessScope() as outer, keras.StatelessScope() as inner:
        assert inner.original_scope is outer
        assert inner.state_mapping == {}


@pytest.mark.backend("jax")
def test_jax_tracer():
    import jax

    def inspect(x):
        y = x + x
        assert y.parent.in_tracers[0] is x
        assert y.parent.outvars == [y.val]

    jax.make_jaxpr(inspect)(1.0)


@pytest.mark.backend("tensorflow")
@pytest.mark.parametrize("xla", [False, True])
def test_tensorflow_xla_context(xla):
    import tensorflow as tf

    probe = tf.function(
        lambda: tf.__internal__.get_enclosing_xla_context() is not None,
        jit_compile=xla,
        autograph=False,
    )
    assert bool(probe()) == xla


@pytest.mark.backend("tensorflow")
def test_tensorflow_determinism_and_checkpoint_hooks():
    from tensorflow.python.framework.config import is_op_determinism_enabled

    assert is_op_determinism_enabled() is False
    assert list(variable([1.0])._serialize_to_tensors()) == ["VARIABLE_VALUE"]
    assert callable(keras.Variable._restore_from_tensors)


@pytest.mark.backend("tensorflow")
def test_tensorflow_marks_what_a_checkpoint_has_restored(tmp_path):
    import tensorflow as tf

    weight = variable([1.0])
    checkpoint = tf.train.Checkpoint(weight=weight)
    path = checkpoint.write(str(tmp_path / "one"))
    assert getattr(weight, "_self_update_uid", -1) == -1
    checkpoint.read(path)
    assert weight._self_update_uid >= 0


@pytest.mark.backend("torch")
def test_torch_counts_assignments():
    counter = variable(0.0)
    before = counter.value._version
    counter.assign(1.0)
    assert counter.value._version > before


@pytest.mark.backend("torch")
def test_torch_unmerged_parts():
    gradient = native_sparse([1, 1], [[1.0], [2.0]], 3)
    assert gradient._indices().tolist() == [[1, 1]]
    assert gradient._values().tolist() == [[1.0], [2.0]]


@pytest.mark.backend("torch")
def test_torch_storage_users_and_copies():
    import torch

    x = torch.zeros(2)
    storage = x.untyped_storage()
    assert torch._C._storage_Use_Count(storage._cdata) == 2
    alias = x.numpy()
    assert torch._C._storage_Use_Count(storage._cdata) == 3
    torch._foreach_copy_([x], [torch.ones(2)])
    assert alias.tolist() == [1, 1]


@pytest.mark.backend("torch")
def test_torch_compiler_takes_a_graph_and_its_inputs():
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    assert list(inspect.signature(_inductor.compile).parameters)[:2] == ["gm", "example_inputs"]
    assert "_allow_non_fake_inputs" in inspect.signature(make_fx).parameters


@pytest.mark.backend("torch")
def test_torch_works_on_many_tensors_at_once():
    import torch

    assert torch._foreach_norm(torch._foreach_mul([torch.ones(4)], 3.0))[0] == 6


@pytest.mark.backend("torch")
def test_torch_lookups_in_the_graph():
    import torch

    class Own(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x + 1)

    table, ids = torch.ones(3, 2, requires_grad=True), torch.tensor([1])
    lookup, selection = torch.nn.functional.embedding(ids, table), table.index_select(0, ids)
    node = lookup.grad_fn
    assert node._saved_indices.tolist() == selection.grad_fn._saved_index.tolist() == [1]
    assert node._saved_padding_idx in (-1, 2**64 - 1)
    assert (node._saved_scale_grad_by_freq, selection.grad_fn._saved_dim) == (False, 0)
    assert table._backward_hooks is table._post_accumulate_grad_hooks is None
    assert callable(torch._C._will_engine_execute_node)
    assert isinstance(Own.apply(table).grad_fn, Own._backward_cls)


@pytest.mark.backend("tensorflow")
def test_tensorflow_knows_when_it_exports():
    from tensorflow.python.saved_model.save_context import in_save_context

    assert in_save_context() is False


@pytest.mark.backend("tensorflow")
def test_a_tape_knows_whether_it_records():
    import tensorflow as tf

    with tf.GradientTape() as tape:
        assert tape._recording is True
    assert tape._recording is False


@pytest.mark.backend("tensorflow")
def test_autograph_leaves_talweg_alone_by_its_conversion_rules():
    from tensorflow.python.autograph.core import config
    from tensorflow.python.autograph.impl import conversion

    assert isinstance(config.CONVERSION_RULES[0], config.DoNotConvert)
    assert conversion.is_allowlisted(talweg.nan.reduce_nanmean)
    assert not conversion.is_allowlisted(variable)


@pytest.mark.backend("tensorflow")
def test_a_graph_asks_for_a_value_at_each_call():
    import tensorflow as tf

    answers = iter(range(10))

    @tf.function(autograph=False)
    def asking():
        graph, ask = tf.compat.v1.get_default_graph(), lambda: tf.constant(next(answers))
        value = graph.capture_call_time_value(ask, tf.TensorSpec((), "int32"), "key")
        assert graph.function_captures.by_ref_internal["key"] is value
        assert callable(graph.function_captures.by_ref_external["key"])
        return value

    assert int(asking()) < int(asking())


@pytest.mark.backend("tensorflow")
def test_the_body_of_a_loop_knows_its_outer_graph():
    import tensorflow as tf

    graphs = []

    @tf.function(autograph=False)
    def looping(pending):
        graphs.append(tf.compat.v1.get_default_graph())
        tf.while_loop(
            lambda x: x,
            lambda x: graphs.append(tf.compat.v1.get_default_graph()) or [~x],
            [pending],
        )

    looping(tf.constant(True))
    assert graphs[1].is_control_flow_graph
    assert graphs[1].outer_graph is graphs[0]
    assert not getattr(graphs[0], "is_control_flow_graph", False)


def test_a_stateless_scope_is_read_and_written_through_two_methods():
    weight, outside, seen = variable([1.0]), variable([2.0]), []
    with (
        keras.StatelessScope([(weight, weight.value)]) as scope,
        patches.noting_outside_reads(scope, lambda v: seen.append(("read", v is outside))),
        patches.checking_writes(scope, lambda v: seen.append(("write", v is weight))),
    ):
        weight.assign(weight.value + outside.value)
    assert set(seen) == {("read", True), ("write", True)}


def test_keras_makes_its_step_from_train_step_and_each_fit_a_history():
    model, x, histories = keras.Sequential([keras.layers.Dense(1)]), keras.ops.ones((1, 1)), []
    model.compile("sgd", "mse", run_eagerly=True)
    step = model.train_step
    vars(model)["train_step"] = lambda *given: histories.append(model.history) or step(*given)
    for _ in range(2):
        model.fit(x, x, verbose=0)
    assert histories[0] is not histories[1]


def test_a_fit_without_a_local_variable_is_refused_only_if_it_is_of_keras():
    source = "def fit(self): return running_fit(self).validation_freq"
    own, of_keras = ({"running_fit": running_fit, "__name__": n} for n in ("mine", "keras.new"))
    for module in (own, of_keras):
        exec(source, module)
    assert own["fit"](keras.Sequential()) == 1
    with pytest.raises(NotImplementedError, match="`fit` has no `validation_freq`"):
        of_keras["fit"](keras.Sequential())


@pytest.mark.skipif(keras_versions.VERSION < (3, 15), reason="Keras has no MultiOptimizer yet")
def test_keras_multi_optimizer_builds_its_parts_and_its_class_stays_as_it_is():
    def built(part):
        optimizer = keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(part))
        optimizer.build([variable([[1.0]])])
        return vars(optimizer)

    assert "scale_loss" not in built(keras.optimizers.SGD())
    assert ("scale_loss" in built(talweg.optimizers.LazyAdam())) == (BACKEND == "torch")
    assert not hasattr(keras.optimizers.MultiOptimizer.scale_loss, "__wrapped__")


def test_hooks_and_frameworks_stay_in_their_places():
    hook = re.compile(
        rf"\.({'|'.join(OPTIMIZER_HOOKS)}|_direction|_keras_logits|_layout|_value|_flatten_layers|_fn_kwargs|_keras_history|_inbound_nodes)\b"
    )
    framework = re.compile(r"^\s*(import|from) (jax|tensorflow|torch)\b", re.MULTILINE)
    for path in SOURCE.rglob("*.py"):
        text = path.read_text()
        assert path.parent.name == "keras_hooks" or not hook.search(text), path
        assert "backend" in path.relative_to(SOURCE).parts or not framework.search(text), path
