"""YAML as plain data, built from PyYAML's events so that nothing in it can be executed."""

import re
from collections.abc import Iterator
from typing import Any, NoReturn

import yaml

from talweg.config.document import MOST_DEPTH, MOST_VALUES, TOO_DEEP, TOO_MANY, Document
from talweg.config.errors import ConfigError, KeyPath, Problem, quoted

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_STANDARD = "tag:yaml.org,2002:"
_PLAIN_TAG = re.compile(
    r"!?|map|omap|pairs|seq|set|binary|null|timestamp|python/(dict|list|tuple|none)"
    r"|(python/)?(bool|float|int|str)"
)
_NULLS = ("", "~", "null", "Null", "NULL")
_FLAGS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Other spellings, such as 010 and 1:30, stay text: YAML's versions disagree about them.
_INTEGER = re.compile(r"[-+]?(0|[1-9][0-9_]{0,30})")
_REAL = re.compile(r"[-+]?([0-9]+\.[0-9]*|\.[0-9]+|[0-9]+(?=[eE]))([eE][-+]?[0-9]+)?")


def parse(text: str) -> Document:
    try:
        return _Builder(yaml.parse(text, _Loader)).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        cause = " ".join(filter(None, [error.context, error.problem]))
        line = mark.line + 1 if mark else None
        if "nesting depth" in cause:  # PyYAML looks ahead, and may meet its own limit first
            raise ConfigError(Problem(TOO_DEEP, line=line)) from None
        if line and "\t" in "".join(text.splitlines()[line - 1 : line]):
            cause += " (YAML is indented with spaces, not tabs)"
        raise ConfigError(Problem(f"this is not valid YAML: {cause}.", line=line)) from None
    except (yaml.YAMLError, UnicodeError) as error:
        cause = str(error).splitlines()[0]
        raise ConfigError(f"this is not valid YAML: {cause}.") from None


class _Builder:
    def __init__(self, events: Iterator[Any]) -> None:
        self.events = events
        self.result = Document(None)
        self.anchors: dict[str, tuple[Any, int]] = {}
        self.count = 0

    def document(self) -> Document:
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                value = self.value(event, ())
                if value is not None and self.result.tree is not None:
                    _refuse(event, "a second YAML document starts here; keep one.")
                self.result.tree = self.result.tree if value is None else value
        return self.result

    def value(self, event: Any, path: KeyPath) -> Any:
        before = self.count
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                _refuse(event, f"the alias *{event.anchor} has no finished anchor before it.", path)
            value, size = self.anchors[str(event.anchor)]
            self.add(size, event)
            return value
        self.add(1, event)
        tag = (event.tag or "").removeprefix(_STANDARD)
        if not _PLAIN_TAG.fullmatch(tag):
            _refuse(event, f"the tag {quoted(tag)} is not plain data, and is never run.", path)
        if isinstance(event, yaml.ScalarEvent):
            is_text = event.style or tag.endswith("str")
            value = event.value if is_text and not tag.endswith("none") else _scalar(event.value)
        elif len(path) >= MOST_DEPTH:
            _refuse(event, TOO_DEEP)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = []
            for place, item in enumerate(self.children()):
                self.result.lines[*path, place] = item.start_mark.line + 1
                value.append(self.value(item, (*path, place)))
        else:
            value = self.mapping(path)
        if event.anchor:
            self.anchors[event.anchor] = value, self.count - before
        return value

    def add(self, values: int, event: Any) -> None:
        self.count += values
        if self.count > MOST_VALUES:
            _refuse(event, TOO_MANY)

    def children(self) -> Iterator[Any]:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        inherited: dict[str, Any] = {}
        for event in self.children():
            key, line = self.value(event, (*path, "?")), event.start_mark.line + 1
            key = event.value if isinstance(event, yaml.ScalarEvent) else quoted(key).strip("'")
            value = self.value(next(self.events), (*path, key))
            if key == "<<":
                for part in value if isinstance(value, list) else [value]:
                    if not isinstance(part, dict):
                        _refuse(event, f"`<<` merges mappings. Received: {quoted(part)}", path)
                    inherited = part | inherited
                continue
            if key in own:
                self.result.repeated[*path, key] = line
            own[key], self.result.lines[*path, key] = value, line
        return inherited | own


def _scalar(text: str) -> Any:
    if text in _NULLS:
        return None
    if _INTEGER.fullmatch(text):
        return int(text.replace("_", ""))
    return float(text) if _REAL.fullmatch(text) else _FLAGS.get(text.lower(), text)


def _refuse(event: Any, message: str, path: KeyPath = ()) -> NoReturn:
    raise ConfigError(Problem(message, path, line=event.start_mark.line + 1))
