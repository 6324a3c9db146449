"""Suggesting the keyword that was meant."""

import difflib
import inspect
import re
from collections.abc import Iterable
from functools import wraps
from typing import Any

# As torch, optax, timm and Hugging Face spell them, and where no likeness of words would tell.
_ELSEWHERE = {
    "alpha": "slow_step_size",
    "b1": "beta_1",
    "b2": "beta_2",
    "betas": "beta_1 beta_2",
    "eta_min": "final_rate",
    "k": "sync_period",
    "learning_rate": "peak_rate",
    "max_grad_norm": "global_clipnorm",
    "min_learning_rate": "final_rate",
    "num_training_steps": "total_steps",
    "t_max": "total_steps",
    "wd": "weight_decay",
}
_ABBREVIATIONS = {"lr": "learning_rate", "eps": "epsilon"}


def argument_names(cls: type, stop_at: type = object) -> list[str]:
    """Those of the class's constructor, and of the ones that it passes `**options` on to."""
    names: list[str] = []
    for base in cls.__mro__[: cls.__mro__.index(stop_at)]:
        if inspect.isfunction(constructor := vars(base).get("__init__")):
            _, *parameters = inspect.signature(constructor).parameters.values()
            names += [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
            if all(p.kind is not p.VAR_KEYWORD for p in parameters):
                break
    return names


def meant(name: str, known: Iterable[str]) -> str | None:
    """The likeliest of the known names, quoted."""
    known = list(known)
    if name == "eps" and "torch_epsilon" in known:  # the same number alone would give other steps
        return "`epsilon`, with `torch_epsilon=True` to add it where torch does"
    words = "_".join(_ABBREVIATIONS.get(word, word) for word in name.lower().split("_"))
    translated = _ELSEWHERE.get(words, "").split()
    containing = [k for k in known if f"_{words}_" in f"_{k}_" or f"_{k}_" in f"_{words}_"]
    found = (
        [k for k in known if k == words]
        or [k for k in translated if k in known]
        or difflib.get_close_matches(words, known, 1, 0.8)
        or containing[:1]
        or difflib.get_close_matches(words, known, 1, 0.65)
    )
    return " and ".join(f"`{each}`" for each in dict.fromkeys(found)) or None


def suggestion(cls: type, name: str, more_names: Iterable[str] = ()) -> str | None:
    """None if the constructor knows the name, or nothing is like it."""
    known = [*argument_names(cls), *more_names]
    return None if name in known else meant(name, known)


def suggest_keywords(cls: Any) -> None:
    """When the constructor refuses a keyword, have the error name `cls._suggestion_for(name)`."""
    if inspect.isfunction(constructor := vars(cls).get("__init__")):
        cls.__init__ = _suggesting(constructor)


def _suggesting(constructor: Any) -> Any:
    @wraps(constructor)
    def construct(self: Any, /, *arguments: Any, **keywords: Any) -> None:
        try:
            constructor(self, *arguments, **keywords)
        except (TypeError, ValueError) as error:
            for name, value in keywords.items():
                is_blamed = re.search(f"['`]{re.escape(name)}['`]", str(error))
                if is_blamed and (likeliest := self._suggestion_for(name)):
                    error.args = (
                        f"{type(self).__name__} has no argument `{name}`. Did you mean "
                        f"{likeliest}? Received: {name}={value!r}",
                    )
                    break
            raise

    return construct
