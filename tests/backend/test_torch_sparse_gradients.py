"""How the lookups on torch build their sparse gradients."""

import pytest

from support.processes import run_python

pytestmark = [pytest.mark.backend("torch"), pytest.mark.stack]


def test_torch_builds_a_sparse_tensor_without_checks():
    import torch

    ids, values = torch.tensor([[1, 1]]), torch.ones(2, 1)
    gradient = torch.ops.aten._sparse_coo_tensor_unsafe.default(ids, values, (2, 1))
    assert gradient.to_dense().tolist() == [[0], [2]]


def test_torch_has_no_warning_about_them(tmp_path):
    """It would give one only once in a process."""
    program = """
        import warnings, keras, numpy as np, talweg
        warnings.filterwarnings("error", "Sparse")
        for layer in (keras.layers.Embedding, talweg.layers.SparseEmbedding):
            model = keras.Sequential([keras.Input((), dtype="int32"), layer(1000, 2)])
            model.compile(talweg.optimizers.LazyAdam(jit_compile=False), "mse")
            model.fit(np.arange(4), np.ones((4, 2)), verbose=0)
            assert model.optimizer.table_paths()[0].path == "rows"
    """
    run_python(program, tmp_path)
