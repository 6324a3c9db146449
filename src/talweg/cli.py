"""The `talweg` command."""

import argparse
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from talweg import __version__
from talweg.store import files
from talweg.store.index import INDEX_NAME, ROLES, Index


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="talweg", description="The optimizer toolkit for Keras 3."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    listing = commands.add_parser("checkpoints", help="print the ranking of a checkpoint folder")
    listing.add_argument("folder", type=Path, metavar="DIR")
    listing.add_argument("--verify", action="store_true", help="check every file's checksum")
    listing.add_argument("--json", action="store_true", help="print JSON")
    listing.set_defaults(run=_checkpoints)
    arguments = parser.parse_args(argv)
    try:
        return int(arguments.run(arguments))
    except (OSError, ValueError) as error:
        print(f"talweg: {error}", file=sys.stderr)
        return 2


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
