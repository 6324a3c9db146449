"""The pydantic types of config blocks, written out or read off a constructor."""

import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Self

import keras
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    WithJsonSchema,
    create_model,
    model_validator,
)

from talweg._core import checks
from talweg.engine import Options, RuleOptimizer
from talweg.engine.facade.base import RowAwareOptimizer


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    is_text = isinstance(value, str) and re.fullmatch(r"\s*[-+]?[0-9.][0-9_.eE+-]*\s*", value)
    try:
        return float(value) if is_text else value
    except ValueError:
        return value


def _patterns(value: Any) -> list[str] | None:
    if value == "None":
        raise ValueError("Input should be a list of regular expressions")
    try:
        return checks.patterns("patterns", value) if not isinstance(value, dict) else _patterns(1)
    except ValueError:
        raise ValueError("Input should be a list of valid regular expressions") from None


def _flag_or_text(value: Any) -> Any:
    """`lazy: "true"` is no pattern."""
    flags = {"true": True, "false": False}
    return flags.get(value.lower(), value) if isinstance(value, str) else value


def _registered_function(name: Any) -> str:
    if not isinstance(name, str) or keras.saving.get_registered_object(name) is None:
        raise ValueError('Input should name a function registered with Keras: "package>name"')
    return name


Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Whole = Annotated[int, BeforeValidator(_number)]
StepsOrShare = Annotated[Real, AfterValidator(lambda x: int(x) if x.is_integer() else x)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Period = Annotated[int, Field(ge=1, lt=2**32), BeforeValidator(_number)]
Patterns = Annotated[
    Any,
    PlainValidator(_patterns),
    WithJsonSchema({"type": ["array", "string", "null"], "items": {"type": "string"}}),
]
FlagOrText = Annotated[bool | str, BeforeValidator(_flag_or_text)]
FunctionName = Annotated[str, BeforeValidator(_registered_function)]


@dataclass(frozen=True)
class Nested:
    """Marks a field that holds blocks of another family: "one", a "list" or a "mapping"."""

    family: str
    container: str = "one"


def nesting_of(model: type[BaseModel], name: str) -> Nested | None:
    return next((m for m in model.model_fields[name].metadata if isinstance(m, Nested)), None)


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", protected_namespaces=())


class Block(Strict):
    name: str | None = None


class GroupEntry(Block):
    """Scales for the paths that `select` matches; or `no_decay`, or `layer_decay`, of the model."""

    select: Patterns = None
    rate_scale: NonNegative = 1.0
    decay_scale: NonNegative = 1.0
    no_decay: bool = False
    layer_decay: Annotated[Real, Field(gt=0, le=1)] | None = None
    blocks: Patterns = None

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.select) + self.no_decay + (self.layer_decay is not None) != 1:
            raise ValueError("Input should have one of `select`, `no_decay` and `layer_decay`")
        if not self.select and (self.rate_scale, self.decay_scale, self.name) != (1, 1, None):
            raise ValueError("Input should have scales or a name only beside `select`")
        if self.blocks is not None and self.layer_decay is None:
            raise ValueError("Input should have `blocks` only beside `layer_decay`")
        return self


def has_groups(model: type[BaseModel]) -> bool:
    field = model.model_fields.get("groups")
    return field is not None and field.annotation == _BY_NAME["groups"]


_SCALARS: dict[Any, Any] = {float: Real, int: Whole, bool: bool, str: str}
# Keras's constructors have no annotations, and a default of 1 does not mean an integer.
_BY_NAME: dict[str, Any] = {
    "schedule": Annotated[Any, Nested("schedule")],
    "schedules": Annotated[Any, Nested("schedule", "list")],
    "sign_decay": Annotated[Any, Nested("schedule")],
    "scale_fn": FunctionName,
    "lazy": FlagOrText,
    "groups": list[GroupEntry] | None,
    "lambda_": Real,
    "jit_compile": FlagOrText,
}
_UNANNOTATED: dict[str, Any] = {
    "boundaries": list[Count],
    "values": list[NonNegative],
    "initial_learning_rate": NonNegative,
    "decay_steps": Period,
    "first_decay_steps": Period,
    "decay_rate": NonNegative,
    "warmup_target": NonNegative | None,
    "exclude_layers": Patterns,
    "adam_lr_ratio": Real,
}
_OPTIONS = typing.get_type_hints(Options)
_KERAS_OPTIONS = inspect.signature(keras.optimizers.SGD.__init__).parameters


def _translated(annotation: Any) -> Any:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation == int | float:
        return StepsOrShare
    if origin in (types.UnionType, typing.Union) and type(None) in arguments:
        others = [argument for argument in arguments if argument is not type(None)]
        return _translated(others[0]) | None if len(others) == 1 else Any
    if origin in (Sequence, list):
        return (
            Patterns if arguments == (str,) else types.GenericAlias(list, _translated(*arguments))
        )
    return annotation if origin is typing.Literal else _SCALARS.get(annotation, Any)


def _field_type(parameter: inspect.Parameter) -> Any:
    if parameter.name == "weight_decay" and parameter.annotation is Any:  # it may be a schedule
        return Annotated[Any, Nested("schedule")]
    if parameter.name == "groups" and parameter.annotation != _OPTIONS["groups"]:
        return _translated(parameter.annotation)  # a registered type's own argument
    if parameter.annotation is not parameter.empty:
        return _BY_NAME.get(parameter.name) or _translated(parameter.annotation)
    if parameter.name in _OPTIONS:
        return _translated(_OPTIONS[parameter.name])
    return _UNANNOTATED.get(parameter.name) or _SCALARS.get(type(parameter.default), Any)


def _parameters(target: Callable[..., Any]) -> Iterator[inspect.Parameter]:
    """The named arguments, and for a class those that `**options` passes on to its parents."""
    owners = [vars(c).get("__init__") for c in target.__mro__] if isinstance(target, type) else []
    for function in filter(None, owners[:-1]) if owners else [target]:
        if function is RowAwareOptimizer.__init__:  # a wrapper passes nothing on to Keras
            return
        parameters = list(inspect.signature(function, eval_str=True).parameters.values())
        yield from (p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY))
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            return
        if function is RuleOptimizer.__init__:
            break
    if isinstance(target, type) and issubclass(target, RuleOptimizer):
        defaults = {name: p.default for name, p in _KERAS_OPTIONS.items()}
        defaults |= target.option_defaults() | {"groups": None}
        for name, hint in _OPTIONS.items():
            kind = inspect.Parameter.KEYWORD_ONLY
            yield inspect.Parameter(name, kind, default=defaults[name], annotation=hint)


def model_of(
    target: Callable[..., Any], supplied: Sequence[str] = (), **changes: Any
) -> type[Block]:
    """The block for a constructor, less what the factory supplies.

    `changes` replace or add fields, each as (type, default).
    """
    found: dict[str, Any] = {}
    inherited = False
    for parameter in _parameters(target):
        inherited = inherited or (parameter.name == "self" and bool(found))
        is_required = parameter.default is parameter.empty
        if parameter.name not in ("self", "name", *supplied) and not (inherited and is_required):
            default = ... if is_required else parameter.default
            found.setdefault(parameter.name, (_field_type(parameter), default))
    summary = (inspect.getdoc(target) or "").partition("\n")[0]
    return create_model(target.__name__, __base__=Block, __doc__=summary, **found | changes)
