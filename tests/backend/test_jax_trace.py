"""Reading rows off a JAX trace is right or declined, never wrong."""

import numpy as np
import pytest

from support.arrays import BACKEND, dense
from talweg.backend import native

pytestmark = pytest.mark.backend("jax")

if BACKEND == "jax":
    import jax
    import jax.numpy as jnp

IDS = np.array([[0, 2], [2, -1]])


def scanned(w, ids):
    return jax.lax.scan(lambda total, i: (total + w[i].sum(), None), 0.0, ids)[0]


def gradient_of(loss):
    return lambda w, ids: jax.grad(lambda w: (loss(w, ids) ** 2).sum())(w)


RECOGNIZED = {
    "take": gradient_of(lambda w, ids: jnp.take(w, ids, axis=0)),
    "index": gradient_of(lambda w, ids: w[ids]),
    "three lookups": gradient_of(lambda w, ids: w[ids] * w[ids.T] + jnp.take(w, ids[0], axis=0)),
    "mixed precision": gradient_of(lambda w, ids: w.astype("float16")[ids]),
    "unused": gradient_of(lambda w, ids: ids * 1.0),
    "chained": lambda w, ids: jnp.zeros_like(w).at[ids[0]].add(w[:2]).at[ids[1]].add(w[2:]),
}
DECLINED = {
    "columns": gradient_of(lambda w, ids: jnp.take(w, ids, axis=1)),
    "entries": gradient_of(lambda w, ids: w[ids[0], ids[1]]),
    "part of a row": gradient_of(lambda w, ids: w[ids, :2]),
    "clipped ids": gradient_of(lambda w, ids: jnp.take(w, ids + 9, axis=0, mode="clip")),
    "tied": gradient_of(lambda w, ids: w[ids] @ w),
    "transposed": gradient_of(lambda w, ids: w.T[ids]),
    "rounded": lambda w, ids: RECOGNIZED["take"](w, ids).astype("float16"),
    "scan": gradient_of(scanned),
    "rescaled": lambda w, ids: 2 * RECOGNIZED["take"](w, ids),
    "onto ones": lambda w, ids: jnp.ones_like(w).at[ids[0]].add(w[:2]),
    "onto the weights": lambda w, ids: w.at[ids[0]].add(w[:2]),
    "overwriting": lambda w, ids: jnp.zeros_like(w).at[ids[0]].set(w[:2]),
    "broadcast": lambda w, ids: jnp.zeros_like(w) + jnp.zeros((1, 4)).at[ids[0]].add(w[:2]),
    "an argument": lambda w, ids: w,
    "named like take": lambda w, ids: jax.jit(lambda w: w + 1)(w),
}


def traced(function):
    @jax.jit
    def both(w, ids):
        gradient = function(w, ids)
        return gradient, native.traced_parts(gradient)

    return both(np.arange(16, dtype="float32").reshape(4, 4), IDS)


@pytest.mark.parametrize("name", RECOGNIZED)
def test_recognized(name):
    gradient, (ids, values) = traced(RECOGNIZED[name])
    np.testing.assert_array_equal(dense(ids, values, 4), gradient)


@pytest.mark.parametrize("name", DECLINED)
def test_declined(name):
    assert traced(DECLINED[name])[1] is None


def test_other_tracers_are_declined():
    def declined(w):
        return native.traced_parts(RECOGNIZED["take"](w, IDS)) is None

    assert declined(jnp.ones((4, 4)))
    assert jax.jit(jax.vmap(declined))(jnp.ones((2, 4, 4))).all()
