"""Every exported optimizer, found by itself, as factories that take the base options."""

import inspect
from functools import partial

import keras
import pytest

import talweg
from talweg.engine import RuleOptimizer

EXPORTED = {name: getattr(talweg.optimizers, name) for name in talweg.optimizers.__all__}
EXPORTED = {name: cls for name, cls in EXPORTED.items() if not inspect.isabstract(cls)}

# The arguments that switch on another branch of a rule, or more state.
_VARIANTS = {
    "SGD": [{"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}],
    "Adam": [{"amsgrad": True, "beta_2": 0.5}],
    "RMSprop": [{"momentum": 0.5, "centered": True}],
    "Nadam": [{"schedule_decay": None}],
    "MAMGD": [{"curvature": True, "k": 0.1, "epsilon": 0.5}],
    "PowerSign": [
        {"alpha": 2.0, "sign_decay": keras.optimizers.schedules.PolynomialDecay(1.0, 8, 0.0)}
    ],
}

RULES = {
    "-".join([name, *variant]): partial(cls, learning_rate=0.0625, **variant)
    for name, cls in EXPORTED.items()
    if issubclass(cls, RuleOptimizer)
    for variant in [{}, *_VARIANTS.get(name, [])]
}
ALL = {**RULES}


def each(factories):
    return pytest.mark.parametrize("make", factories.values(), ids=factories)
