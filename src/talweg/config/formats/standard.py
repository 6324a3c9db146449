"""JSON and TOML, through the standard library."""

import json
import re
import tomllib
from contextlib import suppress

from talweg.config.document import MOST_DEPTH, TOO_DEEP, Document, plain
from talweg.config.errors import ConfigError, Problem
from talweg.config.formats import yaml_text

_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
# `tomllib` takes quadratic time over one long dotted key.
_LONG_KEY = re.compile(
    rf"""^[ \t\[]*+(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MOST_DEPTH}}}""", re.M
)


def parse_json(text: str) -> Document:
    try:
        tree = plain(json.loads(text))
    except json.JSONDecodeError as error:
        message = f"this is not valid JSON: {error.msg} (column {error.colno})."
        raise ConfigError(Problem(message, line=error.lineno)) from None
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ValueError as error:
        raise ConfigError(str(error)) from None
    # JSON is YAML but for tabs and a few escapes, and that parser knows lines and repeated keys.
    as_yaml = _STRING.sub(lambda match: re.sub(r"\\.|[^ -~]", "_", match[0]), text)
    places = Document(None)
    with suppress(ConfigError):
        places = yaml_text.parse(as_yaml.replace("\t", " "))
    return Document(tree, places.lines, places.repeated)


def parse_toml(text: str) -> Document:
    if _LONG_KEY.search(text):
        raise ConfigError(TOO_DEEP)
    try:
        tree = tomllib.loads(text)
    except RecursionError:
        raise ConfigError(TOO_DEEP) from None
    except ValueError as error:
        line = re.search(r"at line (\d+)", str(error))
        message = f"this is not valid TOML: {error}."
        raise ConfigError(Problem(message, line=int(line[1]) if line else None)) from None
    return Document(plain(tree))
