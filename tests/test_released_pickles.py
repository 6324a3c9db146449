"""A pickle names the module of each class in it, so what a release has pickled pins those."""

import json
import pickle
import pkgutil
from pathlib import Path

import pytest

import talweg
from support.arrays import BACKEND

PICKLES = Path(__file__).parent / "data" / "released" / "0.2.0" / "pickles"


@pytest.mark.once
def test_each_public_name_is_still_found_where_it_was_defined():
    for public, defined in json.loads((PICKLES / "paths.json").read_text()).items():
        assert pkgutil.resolve_name(defined) is pkgutil.resolve_name(public), public


def test_objects_that_pickle_their_attributes_load_and_work():
    loaded = pickle.loads((PICKLES / f"{BACKEND}.pickle").read_bytes())
    schedule, group = loaded["schedule"], loaded["group"]
    assert [float(schedule(step)) for step in (0, 1, 4)] == [1.0, 0.75, 0.0]
    schedule._take_span(schedule._span._replace(end=2))
    assert float(pickle.loads(pickle.dumps(schedule))(1)) == 0.5
    assert (type(group), group.rate_scale) == (talweg.groups.Group, 0.5)
    assert loaded["rows"] == talweg.Rows([1], [[0.5]])
    assert loaded["slot"] == talweg.engine.Slot(0.5)
