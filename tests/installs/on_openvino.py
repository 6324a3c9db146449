"""Run by the stacks that have OpenVINO."""

import pytest

from support.inference import check_serving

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
