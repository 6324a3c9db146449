"""The examples in the docstrings and in the manual run."""

import doctest
import re
import sys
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


def test_docstrings(example_names):
    results = [
        doctest.testmod(module, extraglobs=example_names)
        for name, module in list(sys.modules.items())
        if name.startswith("talweg.")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, example_names, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for block in PYTHON_BLOCK.findall(page.read_text()):
        exec(compile(block, page.name, "exec"), example_names)
