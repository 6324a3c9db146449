"""Calling kernels on NumPy arrays, with no framework, and what they should give.

Run as a program, it plays many random cases; `make check-memory` does so under Valgrind.
"""

import sys
import types
from importlib.util import find_spec

import numpy as np

if __name__ == "__main__":  # `import talweg` would bring in Keras, which takes Valgrind minutes
    sys.modules["talweg"] = types.ModuleType("talweg")
    sys.modules["talweg"].__path__ = [
        __file__.removesuffix("tests/support/raw_kernels.py") + "src/talweg"
    ]

from talweg.kernels.buffers import buffer_of
from talweg.kernels.library import kernel_for
from talweg.kernels.program import ADMIT, MEASURE, MERGE, Recorder

HAS_KERNELS = find_spec("llvmlite") is not None
RATE = 0.25


def rowwise_momentum():
    """It has a column of each extent, a row's sum, a number and constants."""
    recorder = Recorder(3, 2)
    do, gradient = recorder.apply, recorder.gradient((3, 2))
    weight, momentum, squares = map(recorder.column, [(3, 2), (3, 2), (3, 1)])
    squares = do("add", squares, recorder.summed(do("square", do("add", gradient, 1.0)), (3, 1)))
    momentum = do("lerp", momentum, gradient, 0.5)
    change = do("multiply", recorder.number(0), do("multiply", momentum, do("rsqrt", squares)))
    return recorder.finish([do("subtract", weight, change), momentum, squares])


def random_tables(generator, widths, id_count):
    """Each as (ids, values, columns). Some ids repeat, some cancel, and some name no row."""
    tables = []
    for width in widths:
        rows, dtype = int(generator.integers(1, 400)), generator.choice(["int32", "int64"])
        strays = [
            -1,
            rows,
            np.iinfo(dtype).min,
            np.iinfo(dtype).max,
            2**32 * (dtype == "int64") - 1,
        ]
        strays.append(2**32 if dtype == "int64" else rows + 1)
        ids = generator.choice([*range(rows), *strays], id_count).astype(dtype)
        values = generator.integers(-1, 2, (id_count, width)).astype("float32")
        values[generator.random(id_count) < 0.3] = 0
        columns = [generator.uniform(1, 2, (rows, w)).astype("float32") for w in (width, width, 1)]
        tables.append((ids, values, columns))
    return tables


def settings(tables, threads):
    return np.array([threads, False, True, *(len(t[2][0]) for t in tables)], "int32")


def update_arguments(tables, threads):
    constants = np.array([rowwise_momentum().constants] * len(tables), "float32")
    gradients = [x for ids, values, _ in tables for x in (ids, values)]
    columns = [column for _, _, own in tables for column in own]
    return [settings(tables, threads), np.array([RATE], "float32"), constants, *gradients, *columns]


def updated(tables, threads):
    tables = [(ids, values, [c.copy() for c in columns]) for ids, values, columns in tables]
    arguments = update_arguments(tables, threads)
    kernel_for(rowwise_momentum().program).run(list(map(buffer_of, arguments)))
    return [column for _, _, columns in tables for column in columns]


def merged(tables, threads):
    outputs = [
        (np.empty(len(ids), "int32"), np.empty_like(values), np.empty(1, "int32"))
        for ids, values, _ in tables
    ]
    given = update_arguments(tables, threads)[: 3 + 2 * len(tables)]
    kernel_for(MERGE).run([buffer_of(x) for each in (given, *outputs) for x in each])
    return outputs


def measured(tables, threads):
    results, given = np.empty((len(tables), 2), "float32"), update_arguments(tables, threads)
    kernel_for(MEASURE).run(list(map(buffer_of, (*given[: 3 + 2 * len(tables)], *results))))
    return results


def dense_gradient(ids, values, columns):
    total, is_real = np.zeros(columns[0].shape), (ids >= 0) & (ids < len(columns[0]))
    np.add.at(total, ids[is_real], values[is_real])
    return total


def expected_columns(ids, values, columns):
    gradient, (weight, momentum, squares) = dense_gradient(ids, values, columns), columns
    squares = squares + ((gradient + 1) ** 2).sum(1, keepdims=True)
    momentum = (momentum + gradient) / 2
    new = weight - RATE * momentum / np.sqrt(squares), momentum, squares
    is_touched = gradient.any(1, keepdims=True)
    return [np.where(is_touched, *pair) for pair in zip(new, columns, strict=True)]


def check(seed, widths, id_count, threads):
    tables = random_tables(np.random.default_rng(seed), widths, id_count)
    expected = [column for table in tables for column in expected_columns(*table)]
    for actual, wanted in zip(updated(tables, threads), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, 2e-6, 2e-6)
    for table, (ids, sums, (count,)) in zip(tables, merged(tables, threads), strict=True):
        gradient = dense_gradient(*table)
        assert sorted(ids[:count]) == np.flatnonzero(gradient.any(1)).tolist()
        assert np.array_equal(sums[:count], gradient[ids[:count]])
        assert np.all(ids[count:] == len(gradient))
        assert not sums[count:].any()
    for table, result in zip(tables, measured(tables, threads), strict=True):
        gradient = dense_gradient(*table)
        np.testing.assert_allclose(result, [np.linalg.norm(gradient), gradient.any(1).sum()], 2e-7)


def check_all_widths():
    for width in range(1, 258):
        check(width, [width, 258 - width], [0, 1, 13, 700][width % 4], threads=1 + width % 5)


def check_admission(seed):
    """Crowded tables of any capacity, and batches of any size."""
    random = np.random.default_rng(seed)
    capacity = int(random.integers(1, 70))
    places, tallies = np.zeros((capacity + -capacity % 16, 4), "int32"), np.zeros((3, 2), "int32")
    settings = np.array([capacity, 1 + seed % 3, 0, 0, 0], "int32")
    for size in (0, 1, 7, 100, 9):
        keys, rows = random.integers(-5, 5, (size, 2), "int32"), np.empty(size, "int32")
        kernel_for(ADMIT).run(list(map(buffer_of, (settings, keys, rows, places, tallies))))
        assert np.array_equal(places[rows[rows != capacity], :2], keys[rows != capacity])


if __name__ == "__main__":
    check_all_widths()
    for seed in range(100):
        check_admission(seed)
    print("All widths give NumPy's numbers.")
