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
model = keras.saving.load_model("model.keras", compile={compiled})
outputs = [model.predict(data()[0], verbose=0)]
if {compiled}:
    with pytest.raises(NotImplementedError, match="only load and predict.*'{backend}'"):
        model.optimizer.apply([np.ones(v.shape, "float32") for v in model.trainable_variables])
    with model.optimizer.averaged():
        model.predict_function = None
        outputs.append(model.predict(data()[0], verbose=0))
np.save("outputs", outputs)
"""


def check_serving(backend, folder, compiled=True):
    ids = keras.Input((3,), dtype="int32")
    vectors = talweg.layers.SparseEmbedding(40, 4, embeddings_initializer=Fixed())(ids)
    head = keras.layers.Dense(1, kernel_initializer=Fixed())
    model = keras.Model(ids, head(talweg.layers.ReduceNanMean(1)(vectors)))
    inner = talweg.optimizers.LazyAdam(talweg.schedules.OneCycle(0.1, 6), state_dtype="bfloat16")
    loss, metric = talweg.losses.IgnoreMissing("mse"), talweg.metrics.IgnoreMissing("mae")
    model.compile(wrap("MovingAverage-Lookahead", inner), loss, metrics=[metric])
    fit(model)
    model.save(folder / "model.keras")
    expected = [model(data()[0])]
    if compiled:
        with model.optimizer.averaged():
            expected.append(model(data()[0]))
    run_python(PROGRAM.format(backend=backend, compiled=compiled), folder, KERAS_BACKEND=backend)
    assert_close(np.load(folder / "outputs.npy"), expected, atol=1e-5)
