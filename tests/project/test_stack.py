"""What must hold on every set of versions, beside the other tests that are marked `stack`."""

import importlib.util
import re
from pathlib import Path

import keras
import numpy as np
import pytest

import talweg
from support.arrays import assert_identical, snapshot
from support.catalogue import in_full, wrap
from support.fast_path import rows_seen_by_rules
from support.inference import check_serving
from support.models import batch_norm_model, data, fit, small_model
from talweg.config.catalogue import families
from talweg.optimizers import LazyAdam

pytestmark = pytest.mark.stack
ROOT = Path(__file__).parents[2]


def test_the_readme_s_first_example_takes_the_fast_path():
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    names = {}
    with rows_seen_by_rules() as seen:
        exec(example, names)
    assert int(names["model"].optimizer.iterations) == 8
    assert seen
    assert 1_000_000 not in seen


def test_the_demo_s_model_takes_the_fast_path():
    specification = importlib.util.spec_from_file_location("demo", ROOT / "examples/movielens.py")
    demo = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(demo)
    demo.WIDTH = 1
    model = demo.rating_model(3.5, talweg.layers.SparseEmbedding, LazyAdam())
    with rows_seen_by_rules() as seen:
        model.fit([np.arange(8), np.arange(8)], np.ones((8, 1)), verbose=0)
    assert len(model.optimizer.tables()) == 2
    assert seen
    assert demo.ROWS not in seen


@pytest.mark.parametrize("saved_by", ["saver", in_full("callback")])
def test_a_save_and_resume_in_mid_epoch_is_exact(saved_by, tmp_path):
    def new_model():
        inner = LazyAdam(0.1, state_dtype="bfloat16", gradient_accumulation_steps=3)
        return batch_norm_model(wrap("MovingAverage", inner), dropout=0.25)

    unbroken, resumed = new_model(), new_model()
    keeper = talweg.callbacks.KeepCheckpoints(tmp_path, keep_best=0, keep_latest=2, save_freq=4)
    # This one never reads the callback's `model`, which would make JAX's `fit` hand back its state.
    by_hand = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: batch == 3 and keeper.saver.save_latest(unbroken, 4)
    )
    fit(unbroken, callbacks=[by_hand if saved_by == "saver" else keeper])
    keeper.saver.restore(resumed, keeper.saver.latest()[-1])
    assert int(resumed.optimizer.variables[0]) == 4
    x, y = data()
    resumed.fit(x[16:], y[16:], batch_size=4, shuffle=False, verbose=0)
    assert_identical(*(snapshot(m.weights + m.optimizer.variables) for m in (resumed, unbroken)))


@pytest.mark.backend("tensorflow")
@pytest.mark.filterwarnings("ignore:Your input ran out")
@pytest.mark.parametrize("inner", [talweg.optimizers.Nadam, keras.optimizers.AdamW])
def test_the_end_of_data_of_unknown_length_is_no_step(inner):
    import tensorflow as tf

    known, unknown = (small_model(wrap("MovingAverage", inner(0.1))) for _ in range(2))
    batches = tf.data.Dataset.from_tensor_slices(data(8)).batch(4)
    known.fit(batches, epochs=3, shuffle=False, verbose=0)
    unknown.fit(batches.filter(lambda *_: True), epochs=3, shuffle=False, verbose=0)
    assert int(unknown.optimizer.iterations) == 6
    assert_identical(*(m.weights + m.optimizer.averages() for m in (unknown, known)))


@pytest.mark.parametrize(
    ("name", "cls", "version"),
    [
        ("multi_optimizer", "MultiOptimizer", "3.15"),
        ("keras_schedule_free_adamw", "ScheduleFreeAdamW", "3.14"),
    ],
)
def test_a_config_s_type_that_keras_lacks_names_the_version(
    name, cls, version, monkeypatch, request
):
    monkeypatch.delattr(keras.optimizers, cls, raising=False)
    families.cache_clear()
    request.addfinalizer(families.cache_clear)
    with pytest.raises(talweg.config.ConfigError, match=f"needs Keras {version} or later"):
        talweg.config.load({"optimizer": {"type": name}, "learning_rate": {"type": "constant"}})


@pytest.mark.once
def test_a_model_loads_and_predicts_on_keras_s_numpy_back_end(tmp_path):
    check_serving("numpy", tmp_path)


@pytest.mark.backend("jax")
def test_a_jax_that_hides_the_rows_is_blamed_and_the_model_is_not(monkeypatch, request):
    import jax

    from talweg.backend.jax import trace, versions

    assert versions.shows_rows()
    expected = fit(small_model(LazyAdam(0.1), rows=125_000))
    monkeypatch.setattr(trace, "_origin", lambda tracer: tracer.renamed_by_a_future_version)
    versions.shows_rows.cache_clear()
    request.addfinalizer(versions.shows_rows.cache_clear)
    with pytest.warns(
        talweg.SlowPathWarning, match=f"JAX {jax.__version__} is not known"
    ) as caught:
        weights = fit(small_model(LazyAdam(0.1), rows=125_000))
    assert not [warning for warning in caught if "tied weights" in str(warning.message)]
    np.testing.assert_allclose(weights[0], expected[0], atol=1e-6)
