"""Run by the stack that has keras-hub and keras-rs: their models, with features combined."""

import keras
import keras_hub
import keras_rs
import numpy as np
import pytest

import talweg
from support.arrays import assert_close, assert_identical, snapshot
from support.fast_path import rows_seen_by_rules
from talweg.callbacks import KeepCheckpoints, UseAverages
from talweg.optimizers import AdamW, LazyAdam, MovingAverage, SkipNonFinite

pytestmark = pytest.mark.stack
RANDOM = np.random.default_rng(0)
LABELS = np.where(np.arange(16) % 5, RANDOM.normal(size=16), np.nan)[:, None]
ITEMS = 125_000


def check_resuming(new_model, inputs, folder):
    """Two shuffled epochs, against a run that crashes in the middle of the second."""

    def train(name, *others):
        keras.utils.set_random_seed(0)
        model = new_model()
        keeper = KeepCheckpoints(folder / name, "loss", keep_best=1, save_freq=1, incremental=True)
        arguments = {"batch_size": 8, "epochs": 2, "verbose": 0}
        keeper.fit(model, inputs, LABELS, callbacks=[UseAverages(), *others], **arguments)
        return model

    unbroken, countdown = train("unbroken"), iter([3, 2, 1, 0])
    keras.utils.set_random_seed(0)
    assert np.any(unbroken.get_weights()[-1] != new_model().get_weights()[-1])
    assert np.isfinite(unbroken.history.history["loss"]).tolist() == [True, True]
    crash = keras.callbacks.LambdaCallback(
        on_train_batch_begin=lambda batch, logs: 1 / next(countdown)
    )
    with pytest.raises(ZeroDivisionError):
        train("broken", crash)
    resumed = train("broken")
    assert_identical(*(snapshot(m.weights + m.optimizer.variables) for m in (resumed, unbroken)))


def test_fine_tuning_a_bert(tmp_path):
    def new_model():
        backbone = keras_hub.models.BertBackbone(50, 1, 2, 8, 16, 0.0, max_sequence_length=6)
        model = keras.Model(backbone.input, keras.layers.Dense(1)(backbone.output["pooled_output"]))
        rate = talweg.schedules.LinearWarmup(0.01, 1, 0.005)
        optimizer = SkipNonFinite(MovingAverage(AdamW(rate, global_clipnorm=1.0), 0.5))
        model.compile(optimizer, talweg.losses.IgnoreMissing("mse"))
        return model

    tokens = RANDOM.integers(0, 50, (16, 6), dtype="int32")
    inputs = {"token_ids": tokens, "segment_ids": tokens * 0, "padding_mask": tokens * 0 + 1}
    check_resuming(new_model, inputs, tmp_path)


class Lengths(keras_hub.models.Preprocessor):
    """A preprocessor, from text to token ids."""

    def __call__(self, x, y=None, sample_weight=None):
        import tensorflow as tf

        tokens = tf.stack([tf.strings.length(x)] * 6, axis=1)
        inputs = {"token_ids": tokens, "segment_ids": tokens * 0, "padding_mask": tokens * 0 + 1}
        return inputs, y


def test_a_task_with_its_preprocessor_and_lora(tmp_path):
    def new_model():
        backbone = keras_hub.models.BertBackbone(50, 1, 2, 8, 16, 0.0, max_sequence_length=6)
        backbone.enable_lora(2)
        task = keras_hub.models.BertTextClassifier(backbone, 1, Lengths(), dropout=0.01)
        task.compile(
            MovingAverage(AdamW(0.01), 0.5), talweg.losses.IgnoreMissing("mse"), metrics=[]
        )
        return task

    check_resuming(new_model, ["a" * length for length in range(16)], tmp_path)


@pytest.mark.parametrize("kind", ["WordPiece", "BytePair"])
def test_a_table_follows_its_tokenizer(kind, tmp_path):
    def new_model(tokens):
        model = keras.Sequential(
            [keras.Input((), dtype="int32"), keras.layers.Embedding(3, 2, name="words")]
        )
        task = keras.Model(model.inputs, model.outputs)
        if kind == "WordPiece":
            task.tokenizer = keras_hub.tokenizers.WordPieceTokenizer(tokens, oov_token="a")
        else:
            ids = {token: tokens.index(token) for token in sorted(tokens)}
            task.tokenizer = keras_hub.tokenizers.BytePairTokenizer(ids, ["a b"])
        return task

    old, new = new_model(["a", "b", "ab"]), new_model(["ab", "a", "b"])
    saver = talweg.checkpoints.ModelSaver(tmp_path, save_format="weights")
    candidate = saver.save_latest(old, 1)
    for load in (saver.restore, saver.warm_start):
        with pytest.raises(ValueError, match="gave the token 'a' row 0, and now gives it row 1"):
            load(new, candidate)
    saver.warm_start(new, candidate, {"words": new.tokenizer})
    assert_identical(new.get_weights(), [old.get_weights()[0][[2, 0, 1]]])


def pooled_model():
    ids = keras.Input((3,), dtype="int32")
    vectors = keras_rs.layers.FeatureCross()(keras_rs.layers.EmbedReduce(ITEMS, 4)(ids))
    return keras.Model(ids, keras.layers.Dense(1)(vectors))


class Distributed(keras.Model):
    """Two features that share one table."""

    def __init__(self):
        super().__init__()
        table = keras_rs.layers.TableConfig("items", ITEMS, 4, placement="default_device")
        features = {n: keras_rs.layers.FeatureConfig(n, table, (8, 3), (8, 4)) for n in "ab"}
        self.tables, self.head = (
            keras_rs.layers.DistributedEmbedding(features),
            keras.layers.Dense(1),
        )

    def call(self, ids):
        vectors = self.tables({"a": ids, "b": ids // 2})
        return self.head(vectors["a"] + vectors["b"])


def language_model():
    ids = keras.Input((3,), dtype="int32")
    embedding = keras_hub.layers.TokenAndPositionEmbedding(ITEMS, 3, 4, tie_weights=False)
    logits = embedding.token_embedding(embedding(ids)[:, 0], reverse=True)
    return keras.Model(ids, keras.layers.Dense(1)(logits[:, :5] + embedding(ids)[:, 1, :1]))


def test_a_recommender_resumes_on_the_fast_path(tmp_path):
    def new_model():
        model = pooled_model()
        model.compile(MovingAverage(LazyAdam(0.01), 0.5), talweg.losses.IgnoreMissing("mse"))
        return model

    with rows_seen_by_rules() as seen:
        check_resuming(new_model, RANDOM.integers(0, ITEMS, (16, 3), dtype="int32"), tmp_path)
    assert seen
    assert ITEMS not in seen


@pytest.mark.parametrize("new_model", [pooled_model, Distributed, language_model])
def test_changing_only_the_optimizer_gives_a_kernel(new_model):
    """Plain SGD does nothing to an untouched row, so Keras's is the reference."""
    ids, results = RANDOM.integers(0, 40, (16, 3), dtype="int32"), []
    for optimizer in (keras.optimizers.SGD(0.5), talweg.optimizers.SGD(0.5, lazy=True)):
        keras.utils.set_random_seed(0)
        model = new_model()
        model.compile(optimizer, "mse")
        model.fit(ids, np.nan_to_num(LABELS), 8, shuffle=False, verbose=0)
        results.append(snapshot(model.weights))
    assert_close(*results)
    assert [each.path for each in optimizer.table_paths() if each.table.shape[0] == ITEMS] == [
        "kernel"
    ]
