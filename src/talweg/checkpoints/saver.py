"""The checkpoint store for Keras models."""

import logging
import math
import os
import warnings
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import keras
import numpy as np

from talweg._core import checks
from talweg._core.notices import TalwegWarning
from talweg._core.watching import own_writes
from talweg.backend import native
from talweg.checkpoints import manifest as manifests
from talweg.checkpoints import model_files, soup
from talweg.checkpoints.manifest import Manifest
from talweg.store.files import CheckpointError
from talweg.store.folder import Folder
from talweg.store.index import Index
from talweg.store.ranking import Candidate, IsBetter, Policy

_SUFFIXES = {"keras": ".keras", "weights": ".weights.h5"}
_logger = logging.getLogger("talweg")


class ModelSaver:
    """Keeps a model's best and latest checkpoints in a folder that survives a kill.

    Each `save_*` returns the new `Candidate`, or None if it was not kept. Each `name` has its own
    lists.

    Args:
        dir: The folder. An existing one is taken up where it was left.
        keep_best: How many of the best to keep; 0 turns `save_best` off.
        keep_latest: How many of the latest to keep; 0 turns `save_latest` off.
        save_format: "keras" or "weights".
        save_optimizer: Whether files hold the optimizer's state, which `resume` needs.
        mode: "min" or "max": which scores are better.
        compare_fn: In place of `mode`: true where its first `Candidate` is the better.
        log_fn: Gets a line for each save and each problem; by default the logger `talweg`.
    """

    def __init__(
        self,
        dir: str | os.PathLike[str] = "checkpoints",
        keep_best: int = 5,
        keep_latest: int = 1,
        save_format: str = "keras",
        save_optimizer: bool = True,
        mode: str = "min",
        compare_fn: IsBetter | None = None,
        log_fn: Callable[[str], Any] | None = None,
    ) -> None:
        for name, function in (("compare_fn", compare_fn), ("log_fn", log_fn)):
            if function is not None and not callable(function):
                checks.reject(name, function, "a function or None")
        self.save_format = checks.choice("save_format", save_format, list(_SUFFIXES))
        self.save_optimizer = checks.flag("save_optimizer", save_optimizer)
        self._log_fn = log_fn
        policy = Policy(
            checks.choice("mode", mode, ["min", "max"]),
            checks.integer("keep_best", keep_best),
            checks.integer("keep_latest", keep_latest),
            compare_fn,
        )
        self._folder = Folder(Path(dir), policy, self._report)
        self._last_written: dict[str, tuple[Candidate, int, list[int]]] = {}

    @property
    def dir(self) -> str:
        return str(self._folder.path)

    def _log(self, message: str, level: int = logging.INFO) -> None:
        if self._log_fn is None:
            _logger.log(level, message)
        else:
            self._log_fn(message)

    def _report(self, message: str) -> None:
        self._log(message)
        warnings.warn(message, TalwegWarning, stacklevel=2)

    def save_best(self, model: Any, score: Any, step: int, name: str = "model") -> Candidate | None:
        """Rank the model by a Python, NumPy or back-end scalar."""
        return self._save(model, step, name, "best", checked_score(score))

    def save_latest(self, model: Any, step: int, name: str = "model") -> Candidate | None:
        return self._save(model, step, name, "latest")

    def save_keep(self, model: Any, step: int, name: str = "model") -> Candidate | None:
        """Save a checkpoint that is never evicted."""
        return self._save(model, step, name, "kept")

    def _save(
        self, model: Any, step: Any, name: str, role: str, score: float | None = None
    ) -> Candidate | None:
        step = checks.integer("step", _plain(step))
        model_files.ready(model, self.save_optimizer)
        if not native.is_chief(model):
            self._log(f"Step {step} of {name!r} is left to the first worker to save.")
            return None
        fingerprint: list[int] = []

        def take_fingerprint() -> None:
            fingerprint[:] = model_files.fingerprint(model, self.save_optimizer)

        same_as, last = None, self._last_written.get(name)
        if last is not None and (last[0].step, last[1]) == (step, id(model)):
            take_fingerprint()
            same_as = last[0].path if fingerprint == last[2] else None

        def write(path: Path) -> None:
            if not self.save_optimizer:  # writing hides the optimizer for a while
                take_fingerprint()
            with ThreadPoolExecutor(1) as pool:
                taken = None if fingerprint else pool.submit(take_fingerprint)
                model_files.writer(model, self.save_optimizer)(path)
            if taken:
                taken.result()

        saved = self.offer(write, step, [role], score, name, same_as)
        if saved is not None:
            self._last_written[name] = (saved, id(model), fingerprint)
        return saved

    def offer(
        self,
        write: model_files.Writer,
        step: int,
        roles: Collection[str],
        score: float | None,
        name: str = "model",
        same_as: str | None = None,
    ) -> Candidate | None:
        """Offer one file for several of the roles "best", "latest" and "kept" at once."""
        if score is not None and not math.isfinite(score):
            self._log(
                f"Step {step} of {name!r} is not ranked: its score is {score}.", logging.WARNING
            )
            roles, score = set(roles) - {"best"}, None
        suffix = _SUFFIXES[self.save_format]
        saved = self._folder.offer(name, step, score, roles, suffix, write, same_as)
        if saved is not None:
            self._log(f"Saved step {step} of {name!r} to {saved.path}.")
        return saved

    def _listed(self, name: str, role: str) -> list[Candidate]:
        with self._folder.reading() as index:
            return self._folder.candidates(index, name, role)

    def best(self, name: str = "model") -> list[Candidate]:
        """Best first."""
        return self._listed(name, "best")

    def latest(self, name: str = "model") -> list[Candidate]:
        """Newest first."""
        return self._listed(name, "latest")

    def kept(self, name: str = "model") -> list[Candidate]:
        """Newest first."""
        return self._listed(name, "kept")

    def resume(self, model: Any, name: str = "model") -> int:
        """Restore the latest weights, seeds and optimizer state, and return that step, or 0."""
        resumed = self.load_newest(model, name)
        return 0 if resumed is None else resumed[0].step

    def load_newest(self, model: Any, name: str = "model") -> tuple[Candidate, Manifest] | None:
        """`resume`, returning the checkpoint and its manifest."""
        native.wait_for_workers(model)  # the first may still be saving
        if self.latest(name) or self.best(name) or self.kept(name):
            # Workers create variables together, which they cannot do while one holds the lock.
            model_files.ready(model, with_optimizer=True)
        with self._folder.reading() as index:
            latest, best, kept = (
                self._folder.candidates(index, name, role) for role in ("latest", "best", "kept")
            )
            others = sorted(kept + best, key=lambda candidate: -candidate.step)
            candidates = list(dict.fromkeys(latest + others))
            for candidate in candidates:
                damage = self._folder.damage(index, candidate)
                if damage is None:
                    return candidate, model_files.load(model, candidate.path, needs_optimizer=True)
                self._report(f"The checkpoint {candidate.path!r} is damaged and skipped: {damage}.")
        if candidates:
            raise CheckpointError(f"Every checkpoint of {name!r} in {self.dir!r} is damaged.")
        return None

    def _verify(self, index: Index, candidate: Candidate) -> None:
        if not isinstance(candidate, Candidate):
            raise TypeError(f"Expected a `Candidate`, such as `best()[0]`. Received: {candidate!r}")
        if damage := self._folder.damage(index, candidate):
            raise CheckpointError(f"The checkpoint {candidate.path!r} cannot be loaded: {damage}.")

    def restore(self, model: Any, candidate: Candidate) -> int:
        """Load a checkpoint, with the optimizer's state if both have one; return its step."""
        with self._folder.reading() as index:
            self._verify(index, candidate)
            has_optimizer = manifests.read(candidate.path)["optimizer"] is not None
        model_files.ready(model, has_optimizer)  # outside the lock, as in `load_newest`
        with self._folder.reading():
            model_files.load(model, candidate.path, needs_optimizer=False)
        return candidate.step

    def average(
        self,
        model: Any,
        candidates: Iterable[Candidate],
        score_fn: Callable[[Any], Any] | None = None,
    ) -> list[Candidate]:
        """Load the mean of the checkpoints' weights, reading one at a time; return those used.

        With `score_fn(model)`, each joins in turn only if the score gets no worse, so give the
        best first. Training goes on from the mean; after an error, from the weights as they were.
        """
        candidates = list(candidates)
        if not candidates:
            checks.reject("candidates", candidates, "one checkpoint or more")
        model_files.ready(model, with_optimizer=False)
        scorer = score_fn and (lambda model: checked_score(score_fn(model)))
        with self._folder.reading() as index:
            for candidate in candidates:
                self._verify(index, candidate)
                model_files.check_weights(model, candidate.path)
            original, is_better = model.get_weights(), self._folder.policy.is_better
            with own_writes():  # the optimizer's copies follow only the result
                try:
                    mean, used = soup.mean_of(model, candidates, scorer, is_better)
                finally:
                    model.set_weights(original)
        model.set_weights(mean)
        return used


def _plain(value: Any) -> Any:
    """A tensor, variable or array of one element as a Python number; all else as it is."""
    if keras.ops.is_tensor(value) or isinstance(value, keras.Variable):
        value = keras.ops.convert_to_numpy(value)
    return value.item() if isinstance(value, np.ndarray | np.generic) and value.size == 1 else value


def checked_score(score: Any) -> float:
    plain = _plain(score)
    if not isinstance(plain, int | float) or isinstance(plain, bool):
        checks.reject("score", score, "one number")
    return float(plain)
