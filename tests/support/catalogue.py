"""Every exported optimizer, found by itself, as factories that take the base options."""

import inspect
from functools import partial

import keras
import pytest

import talweg
from talweg.engine import RuleOptimizer
from talweg.engine.chain.parts import SPANNING_OPTIONS
from talweg.wrappers.base import OptimizerWrapper

EXPORTED = {name: getattr(talweg.optimizers, name) for name in talweg.optimizers.__all__}
EXPORTED = {name: cls for name, cls in EXPORTED.items() if not inspect.isabstract(cls)}

# The arguments that switch on another branch of a rule, or more state.
_VARIANTS = {
    "EpochAdam": [{"steps_per_epoch": 2}],
    "EpochAdamW": [{"steps_per_epoch": 2}],
    "SGD": [{}, {"momentum": 0.8}, {"momentum": 0.8, "nesterov": True}],
    "Adam": [{}, {"amsgrad": True, "beta_2": 0.5}, {"rowwise": True, "cautious": True}],
    "RMSprop": [{}, {"momentum": 0.5, "centered": True}],
    "Nadam": [{}, {"schedule_decay": None}],
    "MAMGD": [{}, {"curvature": True, "k": 0.1, "epsilon": 0.5}],
    "LARS": [{"eeta": 0.25, "nesterov": True}, {"eeta": 0.25, "classic_momentum": False}],
    "RectifiedAdam": [{"beta_2": 0.9, "amsgrad": True, "total_steps": 6, "warmup_proportion": 0.4}],
    "AdaBelief": [{"rectify": False, "epsilon": 1e-3}],
    "Yogi": [{"l1_regularization_strength": 2**-7, "l2_regularization_strength": 0.5}],
    "NovoGrad": [{"grad_averaging": True, "amsgrad": True, "beta_2": 0.5}],
    "ConditionalGradient": [{}, {"ord": "nuclear", "lambda_": 0.5}],
    "AdEMAMix": [{"beta_3": 0.95, "warmup_steps": 3}],
    "Prodigy": [{"d0": 0.125}],
    # Where a covariance is singular, rounding decides its eigenvectors, and a small epsilon would
    # blow the rounding errors along them up to whole steps.
    "SOAP": [{"max_precondition_dim": 4, "precondition_frequency": 2, "epsilon": 0.01}],
    "Adagrad": [{}, {"rowwise": True}],
    "Ftrl": [{}, {"learning_rate_power": -0.75, "l1_regularization_strength": 0.25, "beta": 0.5}],
    "PowerSign": [
        {},
        {"alpha": 2.0, "sign_decay": keras.optimizers.schedules.PolynomialDecay(1.0, 8, 0.0)},
    ],
}


class _NeverLazy(partial):
    """A whole-tensor rule refuses `lazy`, and takes the same tests without it."""

    def __call__(self, lazy=None, **options):
        return super().__call__(**options)


# Each is its base class with `lazy=True`, which one test shows.
PRESETS = {name: cls for name, cls in EXPORTED.items() if name.startswith("Lazy")}
RULES = {
    "-".join([name, *variant]): (_NeverLazy if cls.whole_tensor_need else partial)(
        cls, learning_rate=0.0625, **variant
    )
    for name, cls in EXPORTED.items()
    if issubclass(cls, RuleOptimizer) and name not in PRESETS
    for variant in _VARIANTS.get(name, [{}])
}
ELEMENT_WISE = {name: make for name, make in RULES.items() if not make.func.whole_tensor_need}

_WRAPPER_ARGUMENTS = {
    "EpochClock": {"steps_per_epoch": 2},
    "ExponentialMovingAverage": {"average_decay": 0.6},
    "LatestAverage": {"window": 2, "period": 2},
    "Lookahead": {"sync_period": 3},
    "MovingAverage": {"average_decay": 0.6},
    "SWA": {"start_averaging": 1, "average_period": 2},
    "SkipNonFinite": {"max_consecutive": 3},
    "LossScaleOptimizer": {"initial_scale": 4, "dynamic_growth_steps": 3},
    "EpochLossScaleOptimizer": {"initial_scale": 4},
    "Transformed": {
        "gradient_transformers": [
            talweg.transforms.GradientCentralization(),
            talweg.transforms.AdaptiveGradientClipping(0.5),
        ]
    },
}


def wrap(names, optimizer):
    """Wrap in the classes named in "Outer-Inner"."""
    for name in reversed(names.split("-")):
        if name == "KerasLossScale":
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        else:
            optimizer = EXPORTED[name](optimizer, **_WRAPPER_ARGUMENTS.get(name, {}))
    return optimizer


def _around_adam(names, learning_rate=0.0625, **options):
    return wrap(names, talweg.optimizers.Adam(learning_rate, **options))


def _around_keras(names, learning_rate=0.0625, lazy=None, **options):
    return wrap(names, keras.optimizers.SGD(learning_rate, momentum=0.5, **options))


WRAPPER_NAMES = [
    name + "-EpochClock" * (name == "EpochLossScaleOptimizer")
    for name, cls in EXPORTED.items()
    if issubclass(cls, OptimizerWrapper)
]
NESTED = "LossScaleOptimizer-SkipNonFinite-Lookahead-EpochClock-MovingAverage"
WRAPPERS = {name: partial(_around_adam, name) for name in [*WRAPPER_NAMES, NESTED]}


def _partition(learning_rate=0.0625, lazy=False, **options):
    """The options that span the parts go to the whole, and the others to each part."""
    spanning = {name: options.pop(name) for name in (*SPANNING_OPTIONS, "name") if name in options}
    table = talweg.optimizers.Adam(learning_rate, lazy=lazy, **options)
    rest = talweg.optimizers.Adam(learning_rate, **options)
    return talweg.optimizers.Partition({"embeddings": table}, rest, **spanning)


ALL = RULES | WRAPPERS
# Going through a model is slow, so there each class comes once, with its last arguments. The two
# additions take gradients as Keras does.
ALL_UNDER_FIT = dict({name.split("-")[0]: (name, make) for name, make in RULES.items()}.values())
ALL_UNDER_FIT |= WRAPPERS | {
    "Partition": _partition,
    "KerasLossScale-SWA-Lookahead": partial(_around_adam, "KerasLossScale-SWA-Lookahead"),
    "MovingAverage-Lookahead-KerasSGD": partial(_around_keras, "MovingAverage-Lookahead"),
}


# Between them: several slots, row-wise state, shared scalars, a survey, and a branch in the rule.
REPRESENTATIVE = {"Adam-rowwise-cautious", "Prodigy-d0", NESTED}
REPRESENTATIVE |= {name for name in RULES if name.startswith("SOAP")}


def each(factories):
    return pytest.mark.parametrize("make", factories.values(), ids=factories)


def cases(values, quick):
    """Parameters from a dict, or from a list of names; `make test` runs only the `quick` ones."""
    named = values if isinstance(values, dict) else {name: name for name in values}
    assert named.keys() & set(quick), f"None of {sorted(quick)} is a case."
    return [
        pytest.param(value, id=name, marks=[] if name in quick else [pytest.mark.full])
        for name, value in named.items()
    ]


def in_full(*values, on=()):
    """One case that `make test` leaves out: on the back ends named, or on all."""
    return pytest.param(*values, marks=pytest.mark.full(*on))


def each_in_full(factories, quick=REPRESENTATIVE):
    """`each`, for a test that is too slow for `make test` to run on more than a few."""
    return pytest.mark.parametrize("make", cases(factories, quick))
