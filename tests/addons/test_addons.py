"""`talweg.addons`, beyond the recordings."""

import inspect

import keras
import numpy as np
import pytest

import talweg
import talweg.addons as tfa
from support.arrays import assert_close, assert_identical, snapshot, tensor, variable
from support.models import data, fit, small_model
from support.streams import run

# Addons 0.23's positional arguments.
MOMENTS = "learning_rate beta_1 beta_2 epsilon"
RECTIFIED = "sma_threshold total_steps warmup_proportion min_lr"
PENALTIES = "l1_regularization_strength l2_regularization_strength"
CYCLE = "initial_learning_rate maximal_learning_rate step_size"
SIGNATURES = {
    "AdaBelief": f"{MOMENTS} weight_decay amsgrad rectify {RECTIFIED}",
    "AdamW": f"weight_decay {MOMENTS} amsgrad",
    "AveragedOptimizerWrapper": "optimizer",
    "COCOB": "alpha use_locking",
    "ConditionalGradient": "learning_rate lambda_ epsilon ord",
    "CyclicalLearningRate": f"{CYCLE} scale_fn scale_mode",
    "ExponentialCyclicalLearningRate": f"{CYCLE} scale_mode gamma",
    "LAMB": f"{MOMENTS} weight_decay exclude_from_weight_decay exclude_from_layer_adaptation",
    "LazyAdam": f"{MOMENTS} amsgrad",
    "Lookahead": "optimizer sync_period slow_step_size",
    "MovingAverage": "optimizer average_decay num_updates start_step dynamic_decay",
    "MultiOptimizer": "optimizers_and_layers optimizer_specs",
    "NovoGrad": f"{MOMENTS} weight_decay grad_averaging amsgrad",
    "ProximalAdagrad": f"learning_rate initial_accumulator_value {PENALTIES}",
    "RectifiedAdam": f"{MOMENTS} weight_decay amsgrad {RECTIFIED}",
    "SGDW": "weight_decay learning_rate momentum nesterov",
    "SWA": "optimizer start_averaging average_period",
    "Triangular2CyclicalLearningRate": f"{CYCLE} scale_mode",
    "TriangularCyclicalLearningRate": f"{CYCLE} scale_mode",
    "Yogi": f"learning_rate beta1 beta2 epsilon {PENALTIES} initial_accumulator_value activation",
}
WITH_A_RATE = [name for name, names in SIGNATURES.items() if "learning_rate" in names.split()]
HALVING = keras.optimizers.schedules.ExponentialDecay(0.5, 1, 0.5)
extend = tfa.optimizers.extend_with_decoupled_weight_decay


@pytest.mark.parametrize("name", SIGNATURES)
def test_positional_arguments(name):
    parameters = inspect.signature(getattr(tfa.optimizers, name).__init__).parameters.values()
    positional = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    assert positional == ["self", *SIGNATURES[name].split(), "name"]


@pytest.mark.parametrize("name", WITH_A_RATE)
@pytest.mark.full("jax")
def test_legacy_keywords_and_the_config(name):
    cls = getattr(tfa.optimizers, name)
    first = [0.0] * (name in ("AdamW", "SGDW", "ConditionalGradient"))
    options = {"clipnorm": 0.75, "clipvalue": 0.5}
    legacy = cls(*first, lr=0.25, decay=0.5, **options)
    assert float(keras.ops.convert_to_numpy(legacy.lr)) == 0.25
    schedule = keras.optimizers.schedules.InverseTimeDecay(0.25, 1, 0.5)
    scheduled = cls(*first[: name != "ConditionalGradient"], learning_rate=schedule, **options)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(legacy))
    assert type(copy) is cls
    assert_close(run(copy, "dense", steps=3), run(scheduled, "dense", steps=3))


def test_a_wrapper_s_clipping_reaches_the_step():
    wrapped = tfa.optimizers.MovingAverage(talweg.optimizers.SGD(0.5), clipvalue=0.25)
    assert_close(run(wrapped), run(talweg.optimizers.SGD(0.5, clipvalue=0.25)))
    assert isinstance(wrapped, tfa.optimizers.AveragedOptimizerWrapper)
    with pytest.raises(ValueError, match="already clips"):
        tfa.optimizers.SWA(wrapped, clipnorm=1)
    with pytest.raises(TypeError, match="lr=1"):
        tfa.optimizers.Lookahead("sgd", lr=1)


@pytest.mark.full("tensorflow")
@pytest.mark.parametrize(
    "cls", [tfa.optimizers.SGDW, extend(keras.optimizers.SGD), extend(talweg.optimizers.SGD)]
)
def test_decoupled_decay_is_a_schedule_of_its_own(cls, tmp_path):
    weights, zeros = [variable([1.0], "kernel"), variable([1.0], "bias")], [tensor([0.0])] * 2
    optimizer = cls(HALVING, learning_rate=0.01, exclude_from_weight_decay=["bias"])
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    optimizer.apply(zeros, weights)
    optimizer.apply_gradients(zip(zeros, weights, strict=True), decay_var_list=weights[1:])
    optimizer.apply(zeros, weights)
    assert_close(weights, [[0.5 * 0.875], [0.75]])

    model = small_model(cls(HALVING, lr=0.0))
    before = snapshot(model.weights)
    assert_close(fit(model, size=8), [weight * 0.5 * 0.75 for weight in before])
    model.save(tmp_path / "model.keras")
    assert_close(fit(keras.saving.load_model(tmp_path / "model.keras"), 4), fit(model, 4))


def test_rectified_adam_s_decay_may_be_a_schedule():
    weight, optimizer = variable([1.0]), tfa.optimizers.RectifiedAdam(0.5, weight_decay=HALVING)
    optimizer = keras.optimizers.deserialize(keras.optimizers.serialize(optimizer))
    for _ in range(2):
        optimizer.apply([tensor([0.0])], [weight])
    assert_close([weight, optimizer.get_slot(weight, "m")], [[0.75 * 0.875], [0]])


def test_lazy_adam_is_lazy_for_any_sparse_gradient_and_dense_for_the_rest():
    sparse, dense = (variable(np.ones((2, 1)), name) for name in "ab")
    optimizer = tfa.optimizers.LazyAdam(0.125)
    for row in (0, 1):
        optimizer.apply(
            [talweg.Rows([row], [[1.0]]), tensor(np.eye(2)[:, row, None])], [sparse, dense]
        )
    assert snapshot([dense])[0][0] < 0.8
    assert_close([sparse[0]], [[0.875]])


class RunningMean(tfa.optimizers.AveragedOptimizerWrapper):
    def average_op(self, var, average_var, local_apply_state):
        count = keras.ops.cast(self.iterations, "float32") + 1
        return average_var.assign(average_var + (var - average_var) / count)


def test_an_assigning_average_op_under_fit():
    ours, swa = small_model(RunningMean("sgd")), small_model(tfa.optimizers.SWA("sgd", 0, 1))
    assert_close(fit(ours), fit(swa))
    assert_close(
        [ours.optimizer.get_slot(v, "average") for v in ours.weights], swa.optimizer.averages()
    )


@pytest.mark.full("tensorflow")
def test_multi_optimizer_trains_saves_and_scales(tmp_path):
    model = small_model("sgd")
    table, head = model.get_layer("table"), model.get_layer("head")
    parts = [(tfa.optimizers.LazyAdam(0.125), table), (keras.optimizers.SGD(0.0625, 0.5), [head])]
    model.compile(tfa.optimizers.MultiOptimizer(parts), "mse")
    by_path = keras.optimizers.OptimizerMap(
        keras.optimizers.SGD(0.0625, 0.5), {".*embeddings": talweg.optimizers.LazyAdam(0.125)}
    )
    assert_close(fit(model), fit(small_model(keras.optimizers.MultiOptimizer(by_path))))
    assert model.optimizer.tables() == table.weights
    model.optimizer.learning_rate = 0.0625
    assert_close(
        [spec["optimizer"].learning_rate for spec in model.optimizer.optimizer_specs],
        [1 / 16, 1 / 32],
    )
    model.save(tmp_path / "model.keras")
    assert_identical(fit(keras.saving.load_model(tmp_path / "model.keras")), fit(model))

    model.compile(tfa.optimizers.MultiOptimizer([("sgd", head)]), "mse")
    before = snapshot(table.weights)
    with pytest.warns(talweg.TalwegWarning, match="embeddings.*no optimizer"):
        assert_identical(fit(model)[:1], before)


@pytest.mark.parametrize("update_weights", [False, True])
@pytest.mark.full("tensorflow")
def test_average_model_checkpoint(update_weights, tmp_path):
    def new_model():
        return small_model(tfa.optimizers.MovingAverage(tfa.optimizers.LazyAdam(0.125), 0.5))

    plain, model, path = new_model(), new_model(), str(tmp_path / "model.keras")
    live = fit(plain)
    final = fit(
        model, callbacks=[tfa.callbacks.AverageModelCheckpoint(update_weights, path, "loss")]
    )
    assert_close(keras.saving.load_model(path).weights, plain.optimizer.averages())
    assert_close(final, plain.optimizer.averages() if update_weights else live)
    with pytest.raises(TypeError, match="needs an averaging optimizer"):
        small_model("sgd").fit(
            *data(), callbacks=[tfa.callbacks.AverageModelCheckpoint(True, path)]
        )


def test_the_rest_of_addons_says_that_it_is_not_covered():
    for module, name in [(tfa, "layers"), (tfa, "image"), (tfa.callbacks, "TQDMProgressBar")]:
        with pytest.raises(AttributeError, match=f"does not cover `tfa.*{name}`"):
            getattr(module, name)
