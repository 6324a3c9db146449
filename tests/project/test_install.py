"""Any one back end is enough."""

import subprocess
import sys

import pytest

from support.arrays import BACKEND
from support.processes import FRAMEWORKS, lean_environment

pytestmark = pytest.mark.full
PROGRAM = """
import talweg, keras, numpy as np
model = keras.Sequential([talweg.layers.SparseEmbedding(3, 1, embeddings_initializer="ones")])
model.compile(talweg.optimizers.LazyAdam(0.25), "mse")
model.fit(np.array([1]), np.zeros((1, 1)), verbose=0)
print(keras.backend.backend(), *model.get_weights()[0].ravel().round(3))
"""


def run_without(absent, home):
    environment = lean_environment(absent, KERAS_HOME=str(home))
    environment.pop("KERAS_BACKEND", None)
    command = [sys.executable, "-c", PROGRAM]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_trains_with_only_this_back_end_and_no_setting(tmp_path):
    result = run_without(FRAMEWORKS - {BACKEND}, tmp_path)
    assert result.stdout.split() == [BACKEND, "1.0", "0.75", "1.0"], result.stderr


@pytest.mark.once
def test_without_a_back_end_the_error_names_the_extras(tmp_path):
    assert "extras `jax`" in run_without(FRAMEWORKS, tmp_path).stderr
