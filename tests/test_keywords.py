"""An unknown keyword suggests the one that was meant."""

import inspect

import pytest

import talweg
from support.catalogue import EXPORTED
from talweg import optimizers, schedules
from talweg.addons import optimizers as addons

pytestmark = pytest.mark.once


@pytest.mark.parametrize(
    ("cls", "name", "meant"),
    [
        (optimizers.Adam, "lr", "`learning_rate`?"),
        (optimizers.Adam, "betas", "`beta_1` and `beta_2`"),
        (optimizers.Adam, "beta2", "`beta_2`"),
        (optimizers.AdamW, "eps", "`epsilon`, with `torch_epsilon=True`"),
        (optimizers.RMSprop, "eps", "`epsilon`, with `torch_epsilon=True`"),
        (optimizers.Nadam, "eps", "`epsilon`?"),
        (optimizers.AdaBelief, "eps", "`epsilon`?"),
        (optimizers.AdamW, "param_groups", "`groups`"),
        (optimizers.SGD, "lazzy", "`lazy`"),
        (optimizers.SGD, "clip_norm", "`clipnorm`"),
        (optimizers.MovingAverage, "decay", "`average_decay`"),
        (optimizers.MovingAverage, "lr", "`learning_rate`, on the wrapped optimizer"),
        (optimizers.Lookahead, "k", "`sync_period`"),
        (optimizers.Partition, "global_clip_norm", "`global_clipnorm`"),
        (addons.RectifiedAdam, "warmup", "`warmup_proportion`"),
        (schedules.WarmupCosine, "lr", "`peak_rate`"),
        (schedules.WarmupCosine, "warmup_steps", "`warmup`"),
        (schedules.OneCycle, "max_lr", "`max_learning_rate`"),
    ],
)
def test_other_libraries_names(cls, name, meant):
    needed = {optimizers.Partition: [{}, "sgd"]}.get(cls, ["sgd"] * hasattr(cls, "optimizer"))
    with pytest.raises((TypeError, ValueError)) as caught:
        cls(*needed, **{name: 0.5})
    assert f"Did you mean {meant}" in str(caught.value)
    assert f"{name}=0.5" in str(caught.value)


OURS = [getattr(schedules, name) for name in schedules.__all__]
OURS = [cls for cls in OURS if inspect.isclass(cls) and cls.__module__.startswith("talweg")]


@pytest.mark.parametrize("cls", [*EXPORTED.values(), *OURS], ids=lambda cls: cls.__name__)
def test_a_typo_on_any_class(cls):
    parameters = [p for p in inspect.signature(cls).parameters.values() if p.kind != p.VAR_KEYWORD]
    samples = {
        "learning_rate": 0.1,
        "parts": {},
        "gradient_transformers": [],
        "inner_optimizer": optimizers.EpochAdam(),
    }
    needed = {p.name: samples.get(p.name, "sgd") for p in parameters if p.default is p.empty}
    name = max((p.name for p in parameters), key=len)
    with pytest.raises((TypeError, ValueError), match=f"Did you mean `{name}`"):
        cls(**needed, **{name[:2] + name[3:]: 1})


def test_other_errors_stay_as_they_are():
    with pytest.raises(ValueError, match="`beta_1` must be"):
        optimizers.LAMB(lr=0.1, beta_1=2)
    with pytest.raises(TypeError, match="Pass `weight_decay` to the wrapped optimizer"):
        optimizers.MovingAverage("sgd", weight_decay=0.1)


def test_the_decay_that_keras_ignores():
    with pytest.warns(talweg.TalwegWarning, match="decay=0.1.*`weight_decay`"):
        optimizers.Adam(decay=0.1)
