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
from talweg.store import files
from talweg.store.index import INDEX_NAME, ROLES, Index


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="talweg", description="The optimizer toolkit for Keras 3."
    )
    parser.add_argument("--version", action="version", version=startup.VERSION)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("checkpoints", help="print the ranking of a checkpoint folder")
    listing.add_argument("folder", type=Path, metavar="DIR")
    listing.add_argument("--verify", action="store_true", help="check every file's checksum")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(run=_checkpoints)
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


def _checkpoints(arguments: argparse.Namespace) -> int:
    folder = arguments.folder
    if not (folder / INDEX_NAME).is_file():
        raise ValueError(f"{str(folder)!r} is no checkpoint folder: it has no {INDEX_NAME}.")
    index = Index.read(folder)
    rows: dict[str, dict[str, Any]] = {}
    for path, record in index.files.items():
        rows[path] = {"path": path, "step": record.step, "score": record.score}
        if arguments.verify:
            rows[path]["damage"] = files.damage(folder / path, record.size, record.sha256)
    names = {
        name: {role: [rows[path] for path in index.listed(name, role)] for role in ROLES}
        for name in index.names
    }
    if arguments.json:
        print(json.dumps({"mode": index.mode, "names": names}, indent=2))
    else:
        _print_table(index.mode, names)
    return int(any(row.get("damage") for row in rows.values()))


def _print_table(mode: str, names: dict[str, dict[str, list[dict[str, Any]]]]) -> None:
    if not names:
        print("No checkpoints yet.")
    for name, roles in names.items():
        print(f"{name} (mode {mode})\n  {'role':<10}{'step':>10}{'score':>14}  file")
        for role, rows in roles.items():
            for rank, row in enumerate(rows, start=1):
                score = "-" if row["score"] is None else f"{row['score']:.6g}"
                verdict = f"  {row['damage'] or 'ok'}" if "damage" in row else ""
                label = f"{role} {rank}"
                print(f"  {label:<10}{row['step']:>10}{score:>14}  {row['path']}{verdict}")


if __name__ == "__main__":
    sys.exit(main())
