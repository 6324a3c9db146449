"""The examples in the manual run."""

import re
import zipfile
from pathlib import Path

import pytest

pytestmark = pytest.mark.stack
ROOT = Path(__file__).parents[2]
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")))
    if PYTHON_BLOCK.search(page.read_text())
]


@pytest.mark.full("tensorflow", "jax")
@pytest.mark.filterwarnings("error::talweg.TalwegWarning")
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, example_names, tmp_path, monkeypatch):
    for library in re.findall(r"^import (keras_\w+)", page.read_text(), re.MULTILINE):
        pytest.importorskip(library, reason="the stack `hub` has it")
    monkeypatch.chdir(tmp_path)
    for block in PYTHON_BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), example_names)
    if page.name == "recommender.md":
        assert {each.path for each in example_names["optimizer"].table_paths()} == {"kernel"}
        with zipfile.ZipFile("recommender.keras") as served:
            assert b"talweg" not in served.read("config.json")
