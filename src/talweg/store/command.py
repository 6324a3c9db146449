"""`talweg checkpoints`, which needs no back end."""

import argparse
import json
import sys
from contextlib import closing
from typing import Any

from talweg.store.index import ROLES, Index
from talweg.store.names import INDEX_NAME
from talweg.store.place import place_at
from talweg.store.ranking import Candidate
from talweg.store.reading import View, file_of


def run(arguments: argparse.Namespace) -> int:
    for option in ("pick", "name", "no_optimizer", "trained_only"):
        if getattr(arguments, option) and not arguments.export:
            flag = option.replace("_", "-")
            raise ValueError(f"`--{flag}` says what to `--export`, which is not given.")
    place = place_at(arguments.folder)
    with place.turn(to_write=False):
        try:
            view = View(place, Index.loads(place.read(INDEX_NAME), place.locate(INDEX_NAME)))
        except (FileNotFoundError, NotADirectoryError):
            raise ValueError(
                f"{arguments.folder!r} is no checkpoint folder: it has no {INDEX_NAME}."
            ) from None
        if arguments.export:
            _export(view, arguments)
            return 0
        names = {
            name: {
                role: [_row(view, each, arguments.verify) for each in view.candidates(name, role)]
                for role in ROLES
            }
            for name in view.index.names
        }
    size = sum(record.size for record in view.index.files.values())
    if arguments.json:
        print(json.dumps({"mode": view.index.mode, "size": size, "names": names}, indent=2))
    else:
        _print_table(view.index.mode, names, size)
    rows = [row for roles in names.values() for own in roles.values() for row in own]
    return int(any(row.get("damage") for row in rows))


def _row(view: View, candidate: Candidate, verify: bool) -> dict[str, Any]:
    *earlier, file = view.chain(candidate)
    row = {"path": file, "step": candidate.step, "score": candidate.score}
    parts = list(map(file_of, view.parts(candidate).values()))
    row |= {
        "size": sum(view.index.files[each].size for each in (file, *parts)),
        "rests_on": earlier,
    }
    row |= {"parts": parts} if parts else {}
    return row | ({"damage": view.damage(candidate)} if verify else {})


def _print_table(mode: str, names: dict[str, dict[str, list[dict[str, Any]]]], size: int) -> None:
    for name, roles in names.items():
        print(f"{name} (mode {mode})\n  {'role':<10}{'step':>10}{'score':>14}{'MB':>11}  file")
        for role, rows in roles.items():
            for rank, row in enumerate(rows, start=1):
                score = "-" if row["score"] is None else f"{row['score']:.6g}"
                line = f"  {f'{role} {rank}':<10}{row['step']:>10}{score:>14}"
                line += f"{row['size'] / 1e6:>11,.2f}  {row['path']}"
                if parts := row.get("parts"):
                    line += f"  (and {len(parts)} parts)"
                if earlier := row["rests_on"]:
                    line += f"  (delta {len(earlier)} on the base {earlier[0]})"
                print(line + (f"  {row['damage'] or 'ok'}" if "damage" in row else ""))
    print(f"{size / 1e6:,.2f} MB in all" if names else "No checkpoints yet.")


def _export(view: View, arguments: argparse.Namespace) -> None:
    from talweg.store.formats import export, opening  # NumPy and h5py would slow a listing down

    name, pick, path = arguments.name or "model", arguments.pick or "latest", arguments.export
    listed = [candidate for role in ROLES for candidate in view.candidates(name, role)]
    if pick in ("latest", "best"):
        chosen = view.candidates(name, pick)
    else:
        chosen = [candidate for candidate in listed if str(candidate.step) == pick]
    if not chosen:
        steps = sorted({candidate.step for candidate in listed})
        raise ValueError(
            f"{name!r} has no such checkpoint. The folder has the names {list(view.index.names)}, "
            f"and for this one the steps {steps}. Received: --pick {pick}"
        )
    with closing(opening.opened(view, chosen[0])) as chain:
        with_optimizer = not arguments.no_optimizer
        for note in export.export(chain.contents, path, with_optimizer, arguments.trained_only):
            print(f"talweg: warning: {note}", file=sys.stderr)
    print(f"Wrote {file_of(chosen[0])} to {path}.")
