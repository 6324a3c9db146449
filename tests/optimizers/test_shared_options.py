"""Each rule's help lists exactly the shared options that the rule takes."""

import inspect
import re
from pathlib import Path

import pytest

import talweg
from talweg.engine import Options, RuleOptimizer

pytestmark = pytest.mark.once
VALUES = {
    **dict.fromkeys(["lazy", "catch_up", "cautious", "jit_compile", "use_ema"], True),
    **dict.fromkeys(["weight_decay", "clipnorm", "clipvalue", "global_clipnorm"], 0.5),
    **dict.fromkeys(["ema_momentum", "loss_scale_factor", "lr", "decay"], 0.5),
    **dict.fromkeys(["ema_overwrite_frequency", "gradient_accumulation_steps"], 2),
    **{"groups": [], "state_dtype": "bfloat16", "name": "mine"},
}
EXPORTED = [getattr(talweg.optimizers, name) for name in talweg.optimizers.__all__]
RULES = [cls for cls in EXPORTED if issubclass(cls, RuleOptimizer)]


def described(cls):
    """The entries of `Args` and `Keyword Args`."""
    sections = re.findall(r"Args:\n(.*?)(?:\n\n|$)", inspect.getdoc(cls), re.DOTALL)
    return re.findall(r"^    (\w+):", "\n".join(sections), re.MULTILINE)


def takes(rule, option):
    needed = {"learning_rate": 0.9} if rule is talweg.optimizers.ConditionalGradient else {}
    needed |= {"lazy": True} if option == "catch_up" else {}
    try:
        rule(**needed, **{option: VALUES[option]})
    except (TypeError, ValueError):
        return False
    return True


def test_every_option_is_described():
    assert set(described(Options)) == set(Options.__annotations__) == set(VALUES) - {"lr", "decay"}


@pytest.mark.filterwarnings("ignore:.* ignores decay=0.5")
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: rule.__name__)
def test_a_rule_shows_each_option_that_it_takes_once(rule):
    shown = [name for name in described(rule) if name in VALUES]
    taken = [option for option in VALUES if takes(rule, option)]
    if "decay" in taken and not hasattr(rule, "lr"):  # the others only warn of it
        taken.remove("decay")
    assert sorted(shown) == sorted(taken)


def test_the_reference_has_an_entry_for_every_optimizer():
    pages = (Path(__file__).parents[2] / "docs" / "reference").glob("*.md")
    text = "".join(page.read_text() for page in pages)
    entries = re.findall(r"^::: talweg\.optimizers\.([A-Z]\w+)$", text, re.MULTILINE)
    assert sorted(entries) == sorted(talweg.optimizers.__all__)
