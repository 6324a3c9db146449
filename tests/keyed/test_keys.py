"""`talweg.keys`."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import talweg

pytestmark = pytest.mark.once

# XXH3-64 with seed 0. Stored tables depend on these.
HASHES = {"": 0x2D06800538D394C2, "a": 0xE6C632B61E964E1F, "abc": 0x78AF5F94892F3950}
INTEGERS = [0, -1, 7, 2**31, -(2**31) - 1, 2**63 - 1, -(2**63)]


def unsigned(keys):
    return [low % 2**32 + high % 2**32 * 2**32 for low, high in np.reshape(keys, (-1, 2)).tolist()]


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "array": np.array,
    "objects": lambda x: np.array(x, object),
    "series": pd.Series,
    "index": pd.Index,
    "categories": pd.Categorical,
    "nullable": pd.array,
    "arrow": pa.array,
    "chunks": lambda x: pa.chunked_array([x[:1], x[1:]]),
    "dictionary": lambda x: pa.array(x).dictionary_encode(),
    "polars": pl.Series,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_every_container_gives_the_bits_of_integers_and_the_hashes_of_text(container):
    assert unsigned(talweg.keys(container(INTEGERS))) == [x % 2**64 for x in INTEGERS]
    assert unsigned(talweg.keys(container(list(HASHES)))) == list(HASHES.values())
    encoded = [text.encode() for text in HASHES]
    assert unsigned(talweg.keys(container(encoded))) == list(HASHES.values())


def test_shapes_and_widths():
    for dtype in ("int8", "uint8", "int16", ">i4", "uint32", "uint64"):
        keys = talweg.keys(np.arange(6, dtype=dtype).reshape(3, 2).T)
        assert (keys.shape, keys.dtype, unsigned(keys)) == ((2, 3, 2), "int32", [0, 2, 4, 1, 3, 5])
    assert unsigned(talweg.keys(np.int8(-1))) == [2**64 - 1]
    assert unsigned(talweg.keys([-1, 2**63])) == [2**64 - 1, 2**63]
    assert unsigned(talweg.keys([2**64])) == unsigned(talweg.keys([str(2**64)]))
    assert unsigned(talweg.keys(["é", b"a"])) == unsigned(talweg.keys([b"\xc3\xa9", "a"]))
    assert (talweg.keys("a").shape, talweg.keys([]).shape) == ((2,), (0, 2))


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, 2.0], r"float is no id.*2\.0"),
        (np.array([16777217], "float32"), "float is no id"),
        (pd.Series([1, None]), "missing.*nan"),
        (pd.array([1, None]), "missing"),
        (pd.Series(["a", None]), "missing"),
        (pd.array(["a", None]), "missing"),
        (pa.array([1, None]), "missing"),
        (pa.array(["a", None]), "missing.*None"),
        (np.ma.array([1, 2], mask=[0, 1]), "missing"),
        ([7, "7"], "mix integers and text.*7 and '7'"),
        ([True], "type bool"),
        (np.array([True]), "type bool"),
        (np.array(["2026-01-07"], "datetime64[ns]"), "type datetime64"),
        ([[1], [2, 3]], "one length"),
    ],
)
def test_what_is_no_id_is_refused_by_name(values, message):
    with pytest.raises(ValueError, match=message):
        talweg.keys(values)


@pytest.mark.full
def test_a_tf_data_pipeline_gives_the_same_keys():
    import tensorflow as tf

    columns = {"text": [["a", ""], ["é", "abc"]], "signed": np.reshape(INTEGERS[1:], (2, 3))}
    columns |= {"unsigned": np.array([2**64 - 1, 3], "uint64"), "small": np.int8([-1, 3])}
    each = tf.data.Dataset.from_tensor_slices(columns)
    convert = lambda row: {name: talweg.keys(x) for name, x in row.items()}  # noqa: E731
    for pipeline in (each.map(convert).batch(2), each.batch(2).map(convert)):
        assert pipeline.element_spec["text"].shape.as_list() == [None, 2, 2]
        for name, keys in next(pipeline.as_numpy_iterator()).items():
            np.testing.assert_array_equal(keys, talweg.keys(columns[name]))
    ragged = talweg.keys(tf.ragged.constant([["a"], ["", "abc"]]))
    assert ragged.to_list()[1] == talweg.keys(["", "abc"]).tolist()
    with pytest.raises(ValueError, match="dtype=float32"):
        tf.data.Dataset.from_tensors([1.0]).map(talweg.keys)
