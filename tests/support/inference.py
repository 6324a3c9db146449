"""Serving a trained model on a back end of Keras that does not train."""

import keras
import numpy as np

import talweg
from support.arrays import assert_close
from support.catalogue import wrap
from support.models import Fixed, data, fit
from support.processes import run_python

PROGRAM = """
import talweg, keras, numpy as np, pytest
from support.models import data
assert keras.backend.backend() == "{backend}"
live, averaged = (keras.saving.load_model("model.keras") for _ in range(2))
with averaged.optimizer.averaged():
    outputs = [model.predict(data()[0], verbose=0) for model in (live, averaged)]
with pytest.raises(NotImplementedError, match="only load and predict.*'{backend}'"):
    live.optimizer.apply([np.ones(v.shape, "float32") for v in live.trainable_variables])
np.save("outputs", outputs)
"""


def check_serving(backend, folder, preamble=""):
    ids = keras.Input((3,), dtype="int32")
    vectors = talweg.layers.SparseEmbedding(40, 4, embeddings_initializer=Fixed())(ids)
    keyed = talweg.layers.KeyedEmbedding(99, 4, plain_ids=True, embeddings_initializer=Fixed())
    if backend != "openvino":  # which refuses it; see `on_openvino.py`
        vectors += keyed(ids)
    head = keras.layers.Dense(1, kernel_initializer=Fixed())
    model = keras.Model(ids, head(talweg.layers.ReduceNanMean(1)(vectors)))
    inner = talweg.optimizers.LazyAdam(talweg.schedules.OneCycle(0.1, 6), state_dtype="bfloat16")
    loss, metric = talweg.losses.IgnoreMissing("mse"), talweg.metrics.IgnoreMissing("mae")
    model.compile(wrap("MovingAverage-Lookahead", inner), loss, metrics=[metric])
    fit(model)
    model.save(folder / "model.keras")
    expected = [model(data()[0])]
    with model.optimizer.averaged():
        expected.append(model(data()[0]))
    run_python(preamble + PROGRAM.format(backend=backend), folder, KERAS_BACKEND=backend)
    assert_close(np.load(folder / "outputs.npy"), expected, atol=1e-5)
