"""The description of the shared options, which is written once and shown in every rule's help."""

import inspect
import re
import textwrap
from collections.abc import Iterable

from talweg.engine import Options, RuleOptimizer
from talweg.engine.options import ELEMENT_WISE_OPTIONS
from talweg.optimizers.legacy import LegacyRule

SECTION = "Keyword Args:"
_SHARED = {
    "lazy": "Whether an update changes only the touched rows of tables. True selects the variables "
    'named "embeddings". A regular expression selects tables by variable path instead.',
    "catch_up": "With `lazy`, whether a touched row makes up for the weight decay and the momentum "
    "of the updates that it has missed, and so trains much as under a dense optimizer.",
    "groups": "A list of `talweg.groups.Group`, each of which gives some variables a multiple of "
    "the learning rate or of the weight decay.",
    "cautious": "Whether to skip the entries whose step would go uphill, and to lengthen the other "
    "steps to make up for them (Liang et al., 2024).",
    "state_dtype": '"bfloat16" stores the state in half the memory, with stochastic rounding.',
    "jit_compile": 'Whether dense updates are compiled. The default, "auto", compiles them where '
    "that pays. False also turns row kernels off.",
    "weight_decay": "Unless the rule has a decay of its own, each update begins by taking the "
    "share `learning_rate * weight_decay` off each weight.",
    "clipnorm": "The limit on the norm of each gradient.",
    "clipvalue": "The limit on the absolute value of each entry of a gradient.",
    "global_clipnorm": "The limit on the norm of all gradients together.",
    "use_ema": "Whether to keep Keras's moving average of the weights, which replaces them at the "
    "end of `fit`. It visits every row of a table; `MovingAverage` need not.",
    "ema_momentum": "The share of that average that is kept at each update, by default 0.99.",
    "ema_overwrite_frequency": "If it is given, that average also replaces the weights after "
    "every so many updates.",
    "loss_scale_factor": "A fixed number by which the loss is multiplied and the gradients are "
    "divided, so that small gradients survive float16.",
    "gradient_accumulation_steps": "If it is 2 or more, one real update is made from the mean "
    "gradient of that many calls.",
    "name": "The optimizer's name.",
}
_LEGACY = {
    "lr": "Keras 2's name for `learning_rate`.",
    "decay": "Keras 2's decay of the rate, which divides it by `1 + decay * updates`.",
}


def _options_of(rule: type[RuleOptimizer]) -> dict[str, str]:
    """Those that it takes, and that its `Args` do not describe already."""
    described = re.findall(r"^ {4}(\w+):", inspect.cleandoc(rule.__doc__ or ""), re.MULTILINE)
    left_out = {*described, *(ELEMENT_WISE_OPTIONS if rule.whole_tensor_need else ())}
    rate = inspect.signature(rule.__init__).parameters.get("learning_rate")
    if rate and rate.kind is rate.KEYWORD_ONLY:  # in Keras 2 it had no rate
        left_out.add("lr")
    options = _SHARED | (_LEGACY if issubclass(rule, LegacyRule) else {})
    return {name: text for name, text in options.items() if name not in left_out}


def _add_section(cls: type, options: dict[str, str]) -> None:
    if cls.__doc__ is None:  # as under `python -OO`
        return
    entries = [
        textwrap.fill(f"{name}: {text}", 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        for name, text in options.items()
    ]
    before, *example = re.split(r"\n\n(?=Example:)", inspect.cleandoc(cls.__doc__), maxsplit=1)
    cls.__doc__ = "\n\n".join([before, "\n".join([SECTION, *entries]), *example])


def show_shared_options(candidates: Iterable[object]) -> None:
    """List the options in the docstrings of `Options`, of the base, and of each rule given."""
    _add_section(Options, _SHARED)
    for cls in {RuleOptimizer, *(each for each in candidates if isinstance(each, type))}:
        if issubclass(cls, RuleOptimizer):
            _add_section(cls, _options_of(cls))
