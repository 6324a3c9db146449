"""Turning a model into a file of a checkpoint folder, if any of its lists would keep that."""

import logging
import math
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from talweg.checkpoints import bars, teams
from talweg.checkpoints.capturing import capture
from talweg.store.folder import Folder, Parts
from talweg.store.formats.contents import Contents, Fingerprint
from talweg.store.formats.writing import BASE_SUFFIX, Deltas, WholeFiles
from talweg.store.ranking import Candidate
from talweg.store.team import Team

SUFFIXES = {"keras": ".keras", "weights": ".weights.h5"}


class Writer:
    """The writing half of a `ModelSaver`, which `SavesInFit` uses too."""

    verbose: Any = 1

    def __init__(
        self, folder: Folder, save_format: str, incremental: bool, log: Callable[..., None]
    ) -> None:
        self.folder, self._suffix, self.log = folder, SUFFIXES[save_format], log
        self.files = Deltas(folder) if incremental else WholeFiles(folder, self._suffix)
        self._parts: dict[int, WholeFiles] = {}
        self._last_written: dict[str, tuple[Candidate, Fingerprint]] = {}

    def parts_of(self, team: Team) -> WholeFiles:
        """What writes this worker's rows."""
        deltas, whole = Deltas(self.folder, team.rank), WholeFiles(self.folder, BASE_SUFFIX)
        return self._parts.setdefault(
            team.rank, deltas if isinstance(self.files, Deltas) else whole
        )

    @contextmanager
    def turn(self, team: Team) -> Iterator[None]:
        """The first worker holds the lock for all, once none of them can be waiting for it."""
        with team.together():
            team.wait()
            with (
                bars.showing(self.verbose),
                self.folder.writing() if team.is_first else nullcontext(),
            ):
                yield

    def save(
        self, model: Any, with_optimizer: bool, step: int, role: str, score: float | None, name: str
    ) -> Candidate | None:
        """A model that has not changed since the last save at this step shares that one's file."""
        with self.turn(team := teams.of_shards(model)):
            roles, score = team.first(lambda: self.wanted(step, [role], score, name))
            offer = partial(self.offer, _never_called, step, roles, score, name)
            if not roles:  # which may still evict, under a smaller count
                return team.first(offer)
            contents, last = self.capture(model, with_optimizer), self._last_written.get(name)
            is_repeat = last and last[0].step == step and last[1] == contents.fingerprint()
            is_repeat = all(team.gather(is_repeat))
            if last and is_repeat and team.first(partial(self.folder.lists, last[0])):
                return team.first(partial(offer, same_as=last[0].path))
            saved = self.prepare(contents, step, roles, score, name, team=team)()
        if saved is not None:
            self._last_written[name] = saved, contents.fingerprint()
        return saved

    def wanted(
        self, step: int, roles: Collection[str], score: float | None, name: str = "model"
    ) -> tuple[list[str], float | None]:
        """The roles that would keep a checkpoint, and the score that it can be ranked by."""
        if score is not None and not math.isfinite(score):
            message = f"Step {step} of {name!r} is not ranked: its score is {score}."
            self.log(message, logging.WARNING)
            roles, score = set(roles) - {"best"}, None
        return self.folder.roles_that_keep(name, step, score, roles), score

    def capture(
        self, model: Any, with_optimizer: bool, progress: Any = None, run: Any = None
    ) -> Contents:
        return capture(model, with_optimizer, self._suffix == ".keras", progress, run)

    def prepare(
        self,
        contents: Contents,
        step: int,
        roles: Collection[str],
        score: float | None,
        name: str = "model",
        detach: bool = False,
        team: Team | None = None,
    ) -> Callable[[], Candidate | None]:
        """With `detach`, what is returned may be called in any thread while training goes on."""
        put = partial(self.folder.offer, name, step, score, roles)
        if team and contents.part:
            return partial(self._write_in_parts, contents, step, name, put, team)
        write = self.files.prepare(contents, name, detach)
        return lambda: self._logged(write(put), name)

    def _write_in_parts(
        self, contents: Contents, step: int, name: str, put: Callable[..., Any], team: Team
    ) -> Candidate | None:
        """Nothing counts until the first worker's commit, which waits for all the parts."""
        with self.folder.awaiting_parts() if team.is_first else nullcontext(Parts()) as first:
            parts = team.first(lambda: first)
            with team.together():  # so that nothing is cleared away while another still writes
                if contents.part and contents.part.arrays:
                    write = self.parts_of(team).prepare(contents.part, name, detach=False)
                    write(partial(self.folder.put_part, parts, name, step, team.rank))
            for records in team.gather(parts.records):
                parts.records.update(records)

            def commit() -> Candidate | None:
                write = self.files.prepare(contents, name, detach=False)
                return self._logged(write(partial(put, parts=parts)), name)

            return team.first(commit)

    def offer(
        self,
        write: Callable[[Path], None],
        step: int,
        roles: Collection[str],
        score: float | None,
        name: str,
        same_as: str | None = None,
    ) -> Candidate | None:
        roles, score = self.wanted(step, roles, score, name)
        saved = self.folder.offer(name, step, score, roles, self._suffix, write, same_as)
        return self._logged(saved, name)

    def _logged(self, saved: Candidate | None, name: str) -> Candidate | None:
        if saved is not None:
            self.log(f"Saved step {saved.step} of {name!r} to {saved.path}.")
        return saved


def _never_called(path: Path) -> None:
    raise OSError("another writer has changed the folder")
