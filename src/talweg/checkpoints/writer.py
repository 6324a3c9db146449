"""Turning a model into a file of a checkpoint folder, if any of its lists would keep that."""

import logging
import math
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from talweg.checkpoints import bars
from talweg.checkpoints.capturing import capture
from talweg.store.folder import Folder
from talweg.store.formats.contents import Contents, Fingerprint
from talweg.store.formats.writing import Deltas, WholeFiles
from talweg.store.ranking import Candidate

SUFFIXES = {"keras": ".keras", "weights": ".weights.h5"}


class Writer:
    """The writing half of a `ModelSaver`, which `SavesInFit` uses too."""

    verbose: Any = 1

    def __init__(
        self, folder: Folder, save_format: str, incremental: bool, log: Callable[..., None]
    ) -> None:
        self.folder, self._suffix, self.log = folder, SUFFIXES[save_format], log
        self.files = Deltas(folder) if incremental else WholeFiles(folder, self._suffix)
        self._last_written: dict[str, tuple[Candidate, Fingerprint]] = {}

    def save(
        self, model: Any, with_optimizer: bool, step: int, role: str, score: float | None, name: str
    ) -> Candidate | None:
        """A model that has not changed since the last save at this step shares that one's file."""
        with bars.showing(self.verbose), self.folder.writing():
            roles, score = self.wanted(step, [role], score, name)
            if not roles:  # which may still evict, under a smaller count
                return self.offer(_never_called, step, roles, score, name)
            contents, last = self.capture(model, with_optimizer), self._last_written.get(name)
            is_repeat = last and last[0].step == step and last[1] == contents.fingerprint()
            if last and is_repeat and self.folder.lists(last[0]):
                return self.offer(_never_called, step, roles, score, name, same_as=last[0].path)
            saved = self.prepare(contents, step, roles, score, name)()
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
    ) -> Callable[[], Candidate | None]:
        """With `detach`, what is returned may be called in any thread while training goes on."""
        write = self.files.prepare(contents, name, detach)
        return lambda: self._logged(write(step, roles, score), name)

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
