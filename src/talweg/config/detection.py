"""The Object Detection API's `train_config.optimizer`, translated into talweg's block."""

from itertools import pairwise
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, Field

from talweg.config.errors import KeyPath
from talweg.config.fields import Count, NonNegative, Period, Real, Strict
from talweg.config.validation import Findings


def _shortest_float32(value: float) -> float:
    """Machine-written files spell 0.9 as 0.8999999761581421."""
    if abs(value) > float(np.finfo("float32").max):
        raise ValueError("Input should fit into a float32")
    return float(str(np.float32(value)))


Single = Annotated[NonNegative, AfterValidator(_shortest_float32)]
Positive = Annotated[Single, Field(gt=0)]
Share = Annotated[Single, Field(le=1)]


class Constant(Strict):
    learning_rate: Single = 0.002


class Exponential(Strict):
    initial_learning_rate: Single = 0.002
    decay_steps: Period = 4_000_000
    decay_factor: Positive = 0.95
    staircase: bool = True
    burnin_learning_rate: Single = 0.0
    burnin_steps: Count = 0
    min_learning_rate: Single = 0.0


class Entry(Strict):
    step: Count = 0
    learning_rate: Single = 0.002


class ManualStep(Strict):
    initial_learning_rate: Single = 0.002
    schedule: Any = ()
    warmup: bool = False


class Cosine(Strict):
    learning_rate_base: Single = 0.002
    total_steps: Count = 4_000_000
    warmup_learning_rate: Single = 0.0002
    warmup_steps: Count = 10_000
    hold_base_rate_steps: Count = 0


class Momentum(Strict):
    learning_rate: Any = None
    momentum_optimizer_value: Share = 0.9


class RMSProp(Momentum):
    decay: Share = 0.9
    epsilon: Positive = 1.0


class Adam(Strict):
    learning_rate: Any = None
    epsilon: Single = 1e-8


class Averaging(Strict):
    use_moving_average: bool = True
    moving_average_decay: Share = 0.9999


class Training(Strict):
    gradient_clipping_by_norm: Annotated[Real, AfterValidator(_shortest_float32)] = 0.0
    num_steps: Count = 0


OPTIMIZERS: dict[str, type[Strict]] = {
    "momentum_optimizer": Momentum,
    "rms_prop_optimizer": RMSProp,
    "adam_optimizer": Adam,
}
_SCHEDULES: dict[str, type[Strict]] = {
    "constant_learning_rate": Constant,
    "exponential_decay_learning_rate": Exponential,
    "manual_step_learning_rate": ManualStep,
    "cosine_decay_learning_rate": Cosine,
}
OPTIMIZER_KEYS = (*OPTIMIZERS, *Averaging.model_fields)
TRAINING_KEYS = tuple(Training.model_fields)
_RHO = (
    "RMSprop's `decay` is taken as rho, the discount of the mean square, as its authors meant. "
    "The TF2 builder passed it on as a time decay, which divided the rate by 1 + decay * step."
)


def resolve(findings: Findings) -> dict[str, Any]:
    """The `train_config`, with every default, as far as it concerns the optimizer."""
    tree, path = findings.stack.tree, ("optimizer",)
    training = findings.validated(Training, _only(tree, TRAINING_KEYS), ())
    given = findings.mapping(tree.get("optimizer"), path) or {}
    averaging = findings.validated(Averaging, _only(given, tuple(Averaging.model_fields)), path)
    name, optimizer = _one_of(findings, OPTIMIZERS, given, path, OPTIMIZER_KEYS)
    if optimizer is not None:
        optimizer["learning_rate"] = _schedule(
            findings, optimizer["learning_rate"], (*path, name, "learning_rate")
        )
    findings.is_partial = False  # these files inherit nothing
    findings.raise_any()
    if name == "rms_prop_optimizer":
        findings.notes.append(_RHO)
    if "use_moving_average" not in given:
        findings.notes.append("EMA is on by default; `use_moving_average: false` switches it off.")
    if tree.get("bias_grad_multiplier"):
        findings.notes.append("bias_grad_multiplier has no effect, as under the TF2 trainer.")
    return {"optimizer": {name: optimizer, **(averaging or {})}, **(training or {})}


def _only(tree: dict[str, Any], keys: tuple[str, ...]) -> dict[str, Any]:
    return {key: tree[key] for key in keys if key in tree}


def _one_of(
    findings: Findings, models: dict[str, type[Strict]], given: Any, path: KeyPath, known: Any
) -> tuple[str, dict[str, Any] | None]:
    unknown = [key for key in given if key not in known]
    for key in unknown:
        findings.unknown((*path, key), known)
    names = [key for key in given if key in models and given[key] is not None]
    if len(names) > 1:
        findings.wrong((*path, names[1]), f"there must be one of these, and {names[0]} is set too.")
    elif names:
        return names[0], findings.validated(models[names[0]], given[names[0]], (*path, names[0]))
    elif not unknown:
        findings.missing(path, f"It needs one of {', '.join(models)}.")
    return "", None


def _schedule(findings: Findings, value: Any, path: KeyPath) -> dict[str, Any] | None:
    if (given := findings.mapping(value, path)) is None:
        return None
    name, fields = _one_of(findings, _SCHEDULES, given, path, _SCHEDULES)
    if fields and name == "manual_step_learning_rate":
        fields["schedule"] = _entries(findings, fields["schedule"], (*path, name, "schedule"))
    elif fields and name == "cosine_decay_learning_rate":
        pairs = [("total_steps", "warmup_steps")]
        pairs += [("learning_rate_base", "warmup_learning_rate")] * bool(fields["warmup_steps"])
        for larger, smaller in pairs:
            if fields[larger] < fields[smaller]:
                expectation = f"must be at least {smaller}, which is {fields[smaller]}"
                findings.received((*path, name, larger), expectation, fields[larger])
    return {name: fields}


def _entries(findings: Findings, value: Any, path: KeyPath) -> list[Any]:
    if not isinstance(value, list) or not value:
        findings.received(path, "must have one entry or more", value or [])
        return []
    entries = [findings.validated(Entry, item, (*path, i)) for i, item in enumerate(value)]
    steps = [0, *(entry["step"] for entry in entries if entry)] if all(entries) else []
    for place, (earlier, later) in enumerate(pairwise(steps)):
        if later <= earlier:
            cure = "" if place else " (the rate from step 0 on is initial_learning_rate)"
            findings.received((*path, place, "step"), f"must be above {earlier}{cure}", later)
    return entries


def translated(training: dict[str, Any]) -> dict[str, Any]:
    """talweg's block for a resolved `train_config`, with the TF2 builder's meaning."""
    given = training["optimizer"]
    source = next(name for name in OPTIMIZERS if name in given)
    fields = dict(given[source])
    ((schedule_name, schedule),) = fields.pop("learning_rate").items()
    renamed = {"momentum_optimizer_value": "momentum", "decay": "rho"}
    fields = {renamed.get(key, key): value for key, value in fields.items()}
    if training["gradient_clipping_by_norm"] > 0:
        fields["global_clipnorm"] = training["gradient_clipping_by_norm"]
    name = dict(zip(OPTIMIZERS, ("sgd", "rmsprop", "adam"), strict=True))[source]
    ours = (
        "constant",
        "exponential_decay_with_burnin",
        "piecewise_constant_with_warmup",
        "cosine_decay_with_hold",
    )
    kind = dict(zip(_SCHEDULES, ours, strict=True))[schedule_name]
    if "schedule" in schedule:
        entries = schedule["schedule"]
        schedule = {
            "boundaries": [entry["step"] for entry in entries],
            "values": [schedule["initial_learning_rate"], *(e["learning_rate"] for e in entries)],
            "warmup": schedule["warmup"],
        }
    average = {"average_decay": given["moving_average_decay"]}
    return {
        "optimizer": {"type": name, name: fields},
        "learning_rate": {"type": kind, kind: schedule},
        "ema": average if given["use_moving_average"] else None,
    }
