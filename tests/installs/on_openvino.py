"""Run by the stacks that have OpenVINO."""

import pytest

from support.inference import check_serving


@pytest.mark.stack
@pytest.mark.once
def test_a_model_loads_and_predicts_on_openvino(tmp_path):
    check_serving("openvino", tmp_path)
