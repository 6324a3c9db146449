"""Checking blocks against their pydantic types, and collecting what is wrong."""

from typing import Any

from pydantic import BaseModel, ValidationError

from talweg.config.document import Stack
from talweg.config.errors import ConfigError, KeyPath, Problem, quoted, suggestion
from talweg.config.fields import GroupEntry

_MOST_PROBLEMS = 100
_PARTIAL = (
    "This config is partial, as are the Model Garden files that rely on values set in Python. "
    "Add what is missing, or pass it as `defaults` (`--defaults` on the command line)."
)


class Findings:
    """All problems are reported at once. Notes are surprises, and no errors."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.problems: list[Problem] = []
        self.notes: list[str] = []
        self.is_partial = False

    def wrong(self, path: KeyPath, message: str) -> None:
        if len(self.problems) == _MOST_PROBLEMS:  # each costs a search for its line and its cure
            raise ConfigError(*self.problems, f"These are the first {_MOST_PROBLEMS} problems.")
        self.problems.append(self.stack.problem(message, path))

    def received(self, path: KeyPath, expectation: str, value: Any) -> None:
        hint = " (write null for no value)" if value in ("None", "none") else ""
        self.wrong(path, f"{expectation}. Received: {quoted(value)}{hint}")

    def missing(self, path: KeyPath, hint: str = "") -> None:
        self.is_partial = True
        self.wrong(path, f"this is missing. {hint}".strip())

    def unknown(self, path: KeyPath, known: Any) -> None:
        self.wrong(path, f"unknown key {quoted(path[-1])}. {suggestion(path[-1], known)}")

    def mapping(self, value: Any, path: KeyPath) -> dict[str, Any] | None:
        if isinstance(value, dict | None):
            return value or {}
        self.received(path, "must be a mapping", value)
        return None

    def validated(
        self, model: type[BaseModel], value: Any, path: KeyPath, complete: bool = True
    ) -> dict[str, Any] | None:
        """The fields with their defaults, or None. Unless `complete`, none is required."""
        if (given := self.mapping(value, path)) is None:
            return None
        try:
            return model.model_validate(given).model_dump()
        except ValidationError as failure:
            errors = {_key_path(error["loc"]): error for error in failure.errors()[::-1]}
        for place, error in reversed(errors.items()):
            if error["type"] == "extra_forbidden":
                known = GroupEntry if place[:1] == ("groups",) and place[1:] else model
                self.unknown(path + place, known.model_fields)
            elif complete and error["input"] is None and _has_default(model, place):
                self.wrong(path + place, "this cannot be null. Give it a value, or leave it out.")
            elif complete and (error["type"] == "missing" or error["input"] is None):
                self.missing(path + place)
            elif error["type"] != "missing" and error["input"] is not None:
                expectation = error["msg"].removeprefix("Value error, ").split(", unable")[0]
                self.received(
                    path + place, expectation.replace("Input should", "must"), error["input"]
                )
        return None

    def raise_any(self) -> None:
        if self.problems:
            raise ConfigError(*self.problems, *[_PARTIAL] * self.is_partial)


def _has_default(model: type[BaseModel], place: KeyPath) -> bool:
    return len(place) == 1 and not model.model_fields[str(place[0])].is_required()


def _key_path(location: KeyPath) -> KeyPath:
    """Without the names that pydantic adds for the members of a union."""
    if location[0] == "groups":
        return location[:3]
    return (location[0], *(key for key in location[1:] if isinstance(key, int)))
