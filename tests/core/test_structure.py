"""What keeps the engine readable, and that neither mypy nor import-linter can see."""

import ast
import re
from pathlib import Path

import keras
import pytest

import talweg
from support.arrays import tensor, variable
from support.catalogue import wrap
from talweg.engine.chain.stage import Stage
from talweg.optimizers import LazyAdam, Partition

pytestmark = pytest.mark.once
SOURCE = Path(talweg.__file__).parent
HOOKS = {
    "a walk of the stack": r"currentframe|_getframe|inspect\.stack|f_locals",
    "a swap of a class": r"__class__\"?,? *=|\"__class__\"",
    "a twin": r"object\.__new__",
    "the step of `fit`": r"\.(make_)?train_function\b(?! import)|\"train_function\"",
    "a patch of a live object": r"(vars\((model|layer|scope|store)\)|scope\.\w+ =)",
    "a dynamic import": r"import_module",
}
# Two that only read, and one that fills a scope which it has just made.
ELSEWHERE = {"vars(layer).get(", "vars(layer).items()", "scope.state_mapping = outer."}


@pytest.mark.parametrize("hook", HOOKS)
def test_hooks_live_in_one_folder(hook):
    found = [
        f"{path.relative_to(SOURCE)}: {line.strip()}"
        for path in SOURCE.rglob("*.py")
        for line in path.read_text().splitlines()
        if path.parent.name != "keras_hooks"
        and re.search(HOOKS[hook], line)
        and not any(each in line for each in ELSEWHERE)
    ]
    assert found == []


def test_no_optimizer_or_stage_is_untyped_in_the_engine():
    untyped = [
        f"{path.name}: {function.name}({argument.arg})"
        for path in (SOURCE / "engine").rglob("*.py")
        for function in ast.walk(ast.parse(path.read_text()))
        if isinstance(function, ast.FunctionDef) and function.name != "checked_inner"
        for argument in function.args.args
        if argument.arg in ("optimizer", "owner", "holder", "stage", "wrapper", "rule")
        and ast.unparse(argument.annotation) == "Any"
    ]
    assert untyped == []


def test_an_optimizer_holds_its_stage_and_no_stage_holds_an_optimizer():
    parts = Partition({"bias": talweg.optimizers.SGD()}, LazyAdam())
    optimizer = wrap("LossScaleOptimizer-Monitored-SkipNonFinite-Lookahead-MovingAverage", parts)
    optimizer.apply([tensor([[1.0]]), tensor([1.0])], [variable([[1.0]]), variable([1.0], "bias")])
    stages = list(optimizer._stage.walk())
    assert len(stages) > 6
    assert not isinstance(optimizer, Stage)
    assert not any(isinstance(x, keras.Optimizer) for s in stages for x in vars(s).values())


def test_released_hooks_attach_only_to_a_subclass_that_overrides_one():
    class Plain(LazyAdam):
        pass

    class Hooked(LazyAdam):
        def settle(self):
            super().settle()

    for cls in (LazyAdam, Plain, Hooked):
        inner = cls()
        optimizer = talweg.optimizers.EpochClock(talweg.optimizers.Lookahead(inner, 1))
        optimizer.apply([tensor([[1.0]])], [variable([[1.0]])])
        assert (len(list(optimizer._stage.walk())), inner._waiting is None) == (
            (4, False) if cls is Hooked else (3, True)
        )
    assert LazyAdam.__getattribute__ is object.__getattribute__


def test_addons_classes_are_still_what_they_were_released_as():
    optimizer = talweg.addons.optimizers.AdamW(0.0)
    bases = [talweg.addons.optimizers.DecoupledWeightDecayExtension, talweg.engine.RuleOptimizer]
    bases += [talweg.optimizers.Adam, talweg.optimizers.legacy.LegacyAdam, talweg.engine.rule.Rule]
    assert [cls for cls in bases if not isinstance(optimizer, cls)] == []
