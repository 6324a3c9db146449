"""Each public class and function can be used from its docstring alone, and its examples run."""

import doctest
import importlib
import inspect
import re
from pathlib import Path

import pytest

import talweg
from talweg import engine
from talweg.optimizers.legacy import LegacyAdagrad, LegacyAdam, LegacyRMSprop, LegacySGD
from talweg.range_test import RangeTest

SOURCE = Path(talweg.__file__).parent
ONLY_IN_THE_REFERENCE = [LegacyAdagrad, LegacyAdam, LegacyRMSprop, LegacySGD, RangeTest]


def exported_by(module):
    """The classes and functions in `__all__`, and in that of each module that it lists."""
    for name in module.__all__:
        value = getattr(module, name)
        is_code = inspect.isclass(value) or inspect.isfunction(value)
        if is_code and value.__module__.startswith("talweg."):  # Keras documents its own
            yield f"{module.__name__}.{name}", value
        elif inspect.ismodule(value) and value.__name__ == f"{module.__name__}.{name}":
            yield from exported_by(value)


def public_names():
    """One name for each class or function, though several modules may export it."""
    names = {cls: f"{cls.__module__}.{cls.__name__}" for cls in ONLY_IN_THE_REFERENCE}
    found = [pair for top in (talweg, engine) for pair in exported_by(top)]
    for name, value in sorted(found, key=lambda pair: pair[0].count(".")):
        names.setdefault(value, name)
    return {name: value for value, name in names.items()}


def modules_with_examples():
    paths = [path for path in SOURCE.rglob("*.py") if b">>> " in path.read_bytes()]
    names = [".".join(path.relative_to(SOURCE.parent).with_suffix("").parts) for path in paths]
    return sorted(name.removesuffix(".__init__") for name in names)


PUBLIC = public_names()


def section(docstring, title):
    """The indented lines under a heading such as "Args:"."""
    match = re.search(rf"^{title}:\n((?: .*\n|\n)*)", docstring + "\n", re.MULTILINE)
    return match[1] if match else ""


def named_arguments(value):
    function = value
    if inspect.isclass(value):
        function = value.__new__ if issubclass(value, tuple) else value.__init__
    parameters = list(inspect.signature(function).parameters.values())
    if function is not value:
        del parameters[0]
    return [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]


def omissions(value):
    # Not `inspect.getdoc`, which would take a base class's.
    docstring = inspect.cleandoc(value.__doc__ or "")
    if not docstring:
        return ["a docstring"]
    is_record = hasattr(value, "_fields") or hasattr(value, "__dataclass_fields__")
    entries = section(docstring, "Args") + section(docstring, "Attributes") * is_record
    explained = re.findall(r"^ {4}(\w+):\s+\S", entries, re.MULTILINE)
    missing = [f"Args: {name}" for name in named_arguments(value) if name not in explained]
    return missing if ">>> " in section(docstring, "Example") else [*missing, "an Example"]


@pytest.mark.once
@pytest.mark.parametrize("name", PUBLIC)
def test_has_arguments_and_an_example(name):
    assert omissions(PUBLIC[name]) == []


@pytest.mark.once
def test_finds_the_names_of_nested_modules():
    nested = {"talweg.Rows", "talweg.nan.reduce_nansum", "talweg.addons.optimizers.SGDW"}
    assert nested <= PUBLIC.keys()


@pytest.mark.once
def test_notices_what_a_docstring_omits():
    class Base:
        """Mentions `size` and >>> in passing.

        Args:
            rate: The rate, which is not the
                size: that has no entry.
        """

        def __init__(self, rate, *, size, **options): ...

    class Heir(Base): ...

    assert omissions(Base) == ["Args: size", "an Example"]
    assert omissions(Heir) == ["a docstring"]


@pytest.mark.in_turn
@pytest.mark.full("jax", "tensorflow")
@pytest.mark.parametrize("module", modules_with_examples())
def test_examples_run(module, example_names, tmp_path, monkeypatch):
    found = doctest.DocTestFinder().find(importlib.import_module(module), extraglobs=example_names)
    runner, report = doctest.DocTestRunner(verbose=False), []
    for number, docstring in enumerate(each for each in found if each.examples):
        folder = tmp_path / str(number)
        folder.mkdir()
        monkeypatch.chdir(folder)
        runner.run(docstring, out=report.append)
    assert runner.tries > 0
    assert runner.failures == 0, "".join(report)
