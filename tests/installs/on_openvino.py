"""Run by the stacks that have OpenVINO."""

import pytest

from support.inference import check_serving
from support.keyed import drifting, keyed_model
from support.processes import run_python

# Before Keras 3.16, OpenVINO is left to compute in bfloat16 on the CPUs that have it.
IN_FLOAT32 = """
import openvino
compile_model, exact = openvino.compile_model, {"INFERENCE_PRECISION_HINT": "f32"}
openvino.compile_model = lambda model, device, config=None: compile_model(model, device, exact)
"""


@pytest.mark.stack
@pytest.mark.once
def test_a_model_loads_and_predicts_on_openvino(tmp_path):
    check_serving("openvino", tmp_path, IN_FLOAT32)


WITH_KEYS = """
import talweg, keras, pytest
model = keras.saving.load_model("model.keras")
assert len(model.get_layer("items").keys_and_vectors()[0]) == {size}
with pytest.raises(NotImplementedError, match="'items' cannot run on OpenVINO"):
    model.predict(talweg.keys([1, 2]), verbose=0)
"""


@pytest.mark.stack
def test_a_keyed_table_is_refused_and_not_served_from_wrong_rows(tmp_path):
    model = keyed_model("sgd")
    model.fit(*drifting(8), verbose=0)
    with pytest.raises(Exception, match="'items' cannot run on OpenVINO"):  # which may wrap it
        model.export(str(tmp_path / "model.xml"), "openvino", verbose=False)
    model.save(tmp_path / "model.keras")
    size = model.get_layer("items").usage().size
    run_python(WITH_KEYS.format(size=size), tmp_path, KERAS_BACKEND="openvino")
