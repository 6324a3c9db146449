"""What JAX would hand to a GPU or a TPU. Lowering for one needs none."""

import re
from unittest import mock

import numpy as np
import pytest

from support.arrays import BACKEND, assert_identical, tensor, variable
from support.catalogue import wrap
from talweg import Rows
from talweg.optimizers import SOAP, LazyAdam

pytestmark = [pytest.mark.backend("jax"), pytest.mark.stack]
each_platform = pytest.mark.parametrize("platform", ["cuda", "tpu"])

if BACKEND == "jax":
    import jax

    from talweg.backend.jax import branches, rows


def lowered(optimizer, platform, gradient, rows=6):
    weight = variable(np.zeros((rows, 3)))
    optimizer.build([weight])
    step = jax.jit(lambda state, g, w: optimizer.stateless_apply(state, [g], [w]))
    with mock.patch.object(jax, "default_backend", return_value=platform):
        traced = step.trace([v.value for v in optimizer.variables], gradient, weight.value)
    return traced.lower(lowering_platforms=(platform,)).as_text()


@each_platform
@pytest.mark.parametrize(("names", "loops"), [("EpochClock", 0), ("MovingAverage", 1), ("SWA", 1)])
def test_the_only_loop_is_for_averages_that_are_swapped_in(names, loops, platform):
    rows = Rows(tensor(np.arange(5), "int32"), tensor(np.ones((5, 3))))
    text = lowered(wrap(names, LazyAdam()), platform, rows, rows=5000)
    assert text.count("stablehlo.while") == loops
    assert "talweg_rows" not in text  # a kernel for CPUs


def test_soap_multiplies_in_full_precision():
    text = lowered(SOAP(), "tpu", tensor(np.ones((6, 3))))
    # The decompositions' own products are in functions of their own.
    products = re.findall(r"stablehlo.dot_general .*", text.split("func.func private")[0])
    assert len(products) >= 10
    assert all("[HIGHEST, HIGHEST]" in product for product in products)


@pytest.mark.parametrize("condition", [False, True])
def test_an_accelerator_s_exchange_is_exact(condition):
    sides = [
        [tensor([sign, np.inf], dtype) for dtype in ("float32", "bfloat16")] for sign in (1, -3)
    ]
    exchanged = jax.jit(branches.exchanged_in_one_loop)(condition, tuple(sides))
    for actual, expected in zip(exchanged, sides[::-1] if condition else sides, strict=True):
        assert_identical(actual, expected)


def test_an_accelerator_s_search_finds_the_first_of_equal_ids(monkeypatch):
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *xs, cpu, default: default(*xs))
    ids = np.random.default_rng(0).integers(0, 9, 40, dtype="int32")
    expected = np.searchsorted(np.sort(ids), ids)
    assert_identical([rows._first_place(np.sort(ids), ids)], [expected])
