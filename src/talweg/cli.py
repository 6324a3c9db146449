"""The `talweg` command."""

import argparse
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from talweg import startup
from talweg.store import command as checkpoints_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="talweg", description="The optimizer toolkit for Keras 3."
    )
    parser.add_argument("--version", action="version", version=startup.VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("checkpoints", help="print the ranking of a checkpoint folder")
    listing.add_argument("folder", metavar="DIR", help="a folder, or an fsspec URL")
    listing.add_argument("--verify", action="store_true", help="check every file's checksum")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.add_argument("--export", metavar="FILE", help="write one as .keras or .weights.h5")
    listing.add_argument(
        "--pick", metavar="WHICH", help="what to export: latest (the default), best, or a step"
    )
    listing.add_argument("--name", help="whose checkpoint to export, if not that of 'model'")
    listing.add_argument(
        "--no-optimizer", action="store_true", help="export for inference, to load without talweg"
    )
    listing.add_argument(
        "--trained-only", action="store_true", help="export only what was trained, as .trained.h5"
    )
    listing.set_defaults(run=checkpoints_command.run)
    explain = commands.add_parser("explain", help="print what a config file will do")
    convert = commands.add_parser("convert", help="print a config file as talweg YAML")
    for command in (explain, convert):
        command.add_argument("file", type=Path, metavar="FILE")
        command.add_argument(
            "--set", action="append", default=[], metavar="A.B=1", help="override a value"
        )
        command.add_argument("--defaults", type=Path, metavar="FILE", help="lay a file under it")
    explain.add_argument("--plot", type=Path, metavar="PNG", help="draw the learning rate")
    explain.add_argument("--json", action="store_true", help="print JSON")
    explain.set_defaults(run=_explain)
    convert.set_defaults(run=_convert)
    commands.add_parser("schema", help="print the JSON Schema of configs").set_defaults(run=_schema)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except (ImportError, OSError, ValueError) as error:
        print(f"talweg: {error}", file=sys.stderr)
        return 2


def _config() -> Any:
    """Imported late, as it needs a back end."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    startup.choose_installed_backend(quickest=True)
    from talweg import config

    return config


def _factory(arguments: argparse.Namespace) -> Any:
    config = _config()
    with warnings.catch_warnings(record=True) as caught:
        factory = config.load(arguments.file, arguments.defaults, arguments.set)
    for warning in caught:
        print(f"talweg: warning: {warning.message}", file=sys.stderr)
    return factory


def _explain(arguments: argparse.Namespace) -> int:
    factory = _factory(arguments)
    from talweg import schedules
    from talweg.config import explaining

    facts = explaining.explanation(factory)
    if arguments.plot:
        os.environ.setdefault("MPLBACKEND", "agg")
        steps = facts["learning_rates"][-1][0]
        schedules.plot(factory.build_learning_rate(), steps).figure.savefig(arguments.plot)
    print(json.dumps(facts, indent=2) if arguments.json else explaining.as_text(facts))
    return 0


def _convert(arguments: argparse.Namespace) -> int:
    factory = _factory(arguments)
    from talweg.config import explaining

    print(explaining.as_yaml(factory.to_dict()), end="")
    return 0


def _schema(arguments: argparse.Namespace) -> int:
    print(json.dumps(_config().json_schema(), indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main())
