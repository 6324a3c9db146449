"""The public face of the checkpoint store. `Writer` and `Reader` do its work."""

import logging
import os
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from talweg._core import checks
from talweg._core.notices import TalwegWarning
from talweg._core.variables import plain_number
from talweg.backend import processes
from talweg.checkpoints import teams
from talweg.checkpoints.capturing import ready
from talweg.checkpoints.reader import Reader
from talweg.checkpoints.warm_start import WarmStart, warm_start
from talweg.checkpoints.writer import SUFFIXES, Writer
from talweg.store.folder import Folder
from talweg.store.formats.contents import Manifest
from talweg.store.formats.export import export
from talweg.store.names import INDEX_NAME
from talweg.store.ranking import Candidate, IsBetter, Policy

_logger = logging.getLogger("talweg")


class ModelSaver:
    """Keeps a model's best and latest checkpoints in a folder that survives a kill.

    Use it in a training loop of your own. For `fit`, use `talweg.callbacks.KeepCheckpoints`, which
    is built on it.

    The folder has three lists: the best checkpoints, the latest ones, and those that are kept for
    good. A file is deleted once no list needs it. Several models can share a folder, as each `name`
    has its own lists.

    Args:
        dir: The folder. With the extra `remote`, it may be an fsspec URL such as "s3://bucket/run".
            A folder that already has checkpoints is taken up where it was left.
        keep_best: How many of the best checkpoints to keep. 0 turns `save_best` off.
        keep_latest: How many of the latest checkpoints to keep. 0 turns `save_latest` off.
        save_format: "keras", or "weights" for a model that has no config.
        save_optimizer: Whether the files hold the optimizer's state. `resume` needs it for a
            compiled model.
        mode: "min" if a lower score is better, or "max" if a higher one is.
        compare_fn: A function to rank by in place of `mode`. It takes two `Candidate`s, and returns
            true if the first is the better one.
        log_fn: A function that is given a line of text for each save and each problem. By default
            the lines go to the logger "talweg".
        incremental: Whether to write only the rows and tensors that have changed. Such a checkpoint
            is not a Keras file by itself, but `export` makes one of it.
        verbose: As for `fit`. Unless it is 0, a save or a load that takes over three seconds shows
            its progress.

    Example:
        >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        >>> saver = talweg.checkpoints.ModelSaver("run", keep_best=2)
        >>> for step, loss in [(1, 0.9), (2, 0.4), (3, 0.6)]:
        ...     _ = saver.save_best(model, loss, step)
        ...     _ = saver.save_latest(model, step)
        >>> [(best.step, best.score) for best in saver.best()]
        [(2, 0.4), (3, 0.6)]
        >>> saver.resume(model)
        3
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
        incremental: bool = False,
        verbose: int = 1,
    ) -> None:
        for name, function in (("compare_fn", compare_fn), ("log_fn", log_fn)):
            if function is not None and not callable(function):
                checks.reject(name, function, "a function or None")
        self.save_format = checks.choice("save_format", save_format, list(SUFFIXES))
        self.save_optimizer = checks.flag("save_optimizer", save_optimizer)
        self.incremental = checks.flag("incremental", incremental)
        self._log_fn = log_fn
        policy = Policy(
            checks.choice("mode", mode, ["min", "max"]),
            checks.integer("keep_best", keep_best),
            checks.integer("keep_latest", keep_latest),
            compare_fn,
        )
        self._folder = Folder(dir, policy, self._report)
        self._writer = Writer(self._folder, self.save_format, self.incremental, self._log)
        self._writer.verbose = checks.integer("verbose", verbose)
        literal = Path(dir).absolute()  # where talweg 0.1 put "~/run" and "gs://bucket/run"
        if str(literal) != self.dir and os.path.exists(literal / INDEX_NAME):
            self._report(
                f"Using {self.dir!r}, not the local folder of that name, which has checkpoints. To "
                f"go on from those, move them there, or pass dir={str(literal)!r}."
            )

    @property
    def dir(self) -> str:
        """The absolute path or the URL of the folder."""
        return self._folder.place.root

    @property
    def _reader(self) -> Reader:
        return Reader(self._writer, self._report)

    def _log(self, message: str, level: int = logging.INFO) -> None:
        if self._log_fn is None:
            _logger.log(level, message)
        else:
            self._log_fn(message)

    def _report(self, message: str) -> None:
        self._log(message)
        warnings.warn(message, TalwegWarning, stacklevel=2)

    def save_best(self, model: Any, score: Any, step: int, name: str = "model") -> Candidate | None:
        """Save the model if its score is among the `keep_best` best.

        Of two equal scores, the earlier ranks higher. A score that is not finite is logged, and
        never ranked.

        Args:
            model: A built Keras model.
            score: One number, as a scalar of Python, NumPy or the back end.
            step: The step of training that the model is at.
            name: The name of the model in the folder.

        Returns:
            The new `Candidate`, or None if the checkpoint was not kept.
        """
        return self._save(model, step, name, "best", checked_score(score))

    def save_latest(self, model: Any, step: int, name: str = "model") -> Candidate | None:
        """Save the model as the latest checkpoint.

        The `keep_latest` most recently saved checkpoints stay, whatever their steps are.

        Args:
            model: A built Keras model.
            step: The step of training that the model is at.
            name: The name of the model in the folder.

        Returns:
            The new `Candidate`, or None if the checkpoint was not kept.
        """
        return self._save(model, step, name, "latest")

    def save_keep(self, model: Any, step: int, name: str = "model") -> Candidate | None:
        """Save a checkpoint that is never deleted.

        Args:
            model: A built Keras model.
            step: The step of training that the model is at.
            name: The name of the model in the folder.

        Returns:
            The new `Candidate`. Of several workers, only the first one saves, and the others get
            None. If a weight is sharded over them, all must call this, and all get the `Candidate`.
        """
        return self._save(model, step, name, "kept")

    def _save(
        self, model: Any, step: Any, name: str, role: str, score: float | None = None
    ) -> Candidate | None:
        step = checks.integer("step", plain_number(step))
        ready(model, self.save_optimizer)
        if not (processes.is_chief(model) or teams.sharded_weights(model)):
            self._log(f"Step {step} of {name!r} is left to the first worker to save.")
            return None
        return self._writer.save(model, self.save_optimizer, step, role, score, name)

    def offer(
        self,
        write: Callable[[Path], None],
        step: int,
        roles: Collection[str],
        score: float | None,
        name: str = "model",
        same_as: str | None = None,
    ) -> Candidate | None:
        """Offer a file that you write yourself to several of the lists at once.

        Args:
            write: A function that writes the file to the path that it is given. It is called only
                if a list would keep the file.
            step: The step of training that the file is from.
            roles: The lists to offer it to: any of "best", "latest" and "kept".
            score: The score to rank it by. It may be None unless "best" is among the roles.
            name: The name of the model in the folder.
            same_as: The path of a listed checkpoint with the same contents, whose file is then used
                in place of a new one.

        Returns:
            The new `Candidate`, or None if no list kept it.
        """
        return self._writer.offer(write, step, roles, score, name, same_as)

    def best(self, name: str = "model") -> list[Candidate]:
        """List the best checkpoints.

        Args:
            name: The name of the model in the folder.

        Returns:
            Their `Candidate`s, with the best first.
        """
        return self._reader.listed(name, "best")

    def latest(self, name: str = "model") -> list[Candidate]:
        """List the latest checkpoints.

        Args:
            name: The name of the model in the folder.

        Returns:
            Their `Candidate`s, with the newest first.
        """
        return self._reader.listed(name, "latest")

    def kept(self, name: str = "model") -> list[Candidate]:
        """List the checkpoints that are kept for good.

        Args:
            name: The name of the model in the folder.

        Returns:
            Their `Candidate`s, with the newest first.
        """
        return self._reader.listed(name, "kept")

    def resume(self, model: Any, name: str = "model") -> int:
        """Restore the weights, the seeds and the optimizers' state from the latest checkpoint.

        A damaged checkpoint is skipped with a warning, and the one before it is used.

        Args:
            model: The model to load into. It must be built and compiled as the saved one was.
            name: The name of the model in the folder.

        Returns:
            The step of the checkpoint, or 0 if there is no checkpoint.

        Raises:
            ValueError: If the checkpoint does not fit the model, or its tokens had other ids.
            CheckpointError: If every checkpoint is damaged.
        """
        resumed = self.load_newest(model, name)
        return 0 if resumed is None else resumed[0].step

    def load_newest(self, model: Any, name: str = "model") -> tuple[Candidate, Manifest] | None:
        """Do what `resume` does, and say which checkpoint was loaded.

        Args:
            model: The model to load into. It must be built and compiled as the saved one was.
            name: The name of the model in the folder.

        Returns:
            The `Candidate` and its manifest, which is a dictionary that describes what was saved.
            If there is no checkpoint, the result is None.
        """
        with self._reader.newest(model, name) as checkpoint:
            if checkpoint is None:
                return None
            checkpoint.check_to_resume(model)
            checkpoint.load(model)
            return checkpoint.candidate, checkpoint.contents.manifest

    def restore(self, model: Any, candidate: Candidate, with_optimizer: bool = True) -> int:
        """Load a checkpoint of your choice into a model.

        Args:
            model: A built model with the same weights' shapes as the saved one.
            candidate: The checkpoint, such as `best()[0]`.
            with_optimizer: Whether to load the optimizer's state too. That happens only if both the
                checkpoint and the model have an optimizer.

        Returns:
            The step of the checkpoint.

        Raises:
            ValueError: If the checkpoint does not fit the model, or its tokens had other ids.
            CheckpointError: If the checkpoint is damaged.
        """
        with self._reader.opened(candidate, model) as checkpoint:
            checkpoint.load(model, checks.flag("with_optimizer", with_optimizer))
        return candidate.step

    def export(
        self,
        candidate: Candidate,
        path: str | os.PathLike[str],
        with_optimizer: bool | None = None,
        trained_only: bool = False,
    ) -> None:
        """Write a checkpoint as one file on the local disk: by default, a plain Keras file.

        The file has the weights that were in the model when the checkpoint was saved. It warns if
        that leaves out their averages, or if a file for inference still needs talweg.

        Args:
            candidate: The checkpoint, such as `best()[0]`.
            path: The file to write. It must end in `.keras` or `.weights.h5`, or with
                `trained_only` in `.trained.h5`. A checkpoint that was saved with
                `save_format="weights"` cannot become a `.keras` file.
            with_optimizer: False gives a file for inference, which is not compiled and loads
                without talweg. By default a Keras file has all that the checkpoint has.
            trained_only: Whether to write only the weights that training changes, such as LoRA's
                factors. `talweg.checkpoints.load_trained` loads such a file.
        """
        is_whole = with_optimizer is None or checks.flag("with_optimizer", with_optimizer)
        if checks.flag("trained_only", trained_only) and with_optimizer:
            checks.reject("with_optimizer", with_optimizer, "False or None with `trained_only`")
        with self._reader.opened(candidate) as checkpoint:
            notes = export(checkpoint.contents, path, is_whole, trained_only)
        for note in notes:
            self._report(note)

    def warm_start(
        self,
        model: Any,
        candidate: Candidate,
        vocabularies: Mapping[str, Any] | None = None,
        restart_schedule: bool = False,
    ) -> WarmStart:
        """Load what fits, layer by layer, into a model that differs from the saved one.

        Layers are matched by the names that you gave them, and the others by their places. A table
        that has grown keeps its old rows, with their optimizer state and averages. If a lookup
        layer of the model gives its tokens other ids now, the rows that it feeds follow them.
        Everything else that is new keeps its initial values. The optimizer takes over the saved
        counts, and keeps the rate that it was compiled with.

        Args:
            model: A built model. Compile it first if the optimizer's state should be loaded too.
            candidate: The checkpoint, such as `latest()[0]`.
            vocabularies: For the layers whose tokens the model's graph does not show, a dictionary
                from a layer's name to one of these: the lookup layer whose tokens its rows follow;
                a pair of lists, of its old and its new tokens, with one token for each row; or
                None if its rows stay where they are. Where several axes could hold the tokens, add
                the axis, as in `(old_tokens, new_tokens, 0)` or `(lookup, 0)`.
            restart_schedule: Whether the rate's schedule begins again, with that of any other
                setting. The counts go on, so the moments stay valid. Later checkpoints keep the
                restart. If this is False, there is a warning when the schedule is spent.

        Returns:
            A `WarmStart`, which is a printable report of what was loaded, moved and left.

        Raises:
            ValueError: If nothing in the checkpoint fits the model, or if it is unclear which rows
                a changed lookup feeds. Nothing is loaded then.
        """
        checks.flag("restart_schedule", restart_schedule)
        with self._reader.opened(candidate, model) as checkpoint:
            return warm_start(model, checkpoint, vocabularies or {}, restart_schedule)

    def average(
        self,
        model: Any,
        candidates: Iterable[Candidate],
        score_fn: Callable[[Any], Any] | None = None,
    ) -> list[Candidate]:
        """Load the mean of several checkpoints' weights into a model.

        The checkpoints are read one at a time. Training goes on from the mean. If an error occurs,
        the model keeps the weights that it had.

        Args:
            model: A built model with the same weights' shapes as the saved ones.
            candidates: The checkpoints, such as `best()`.
            score_fn: A function that takes the model and returns its score. If it is given, each
                checkpoint in turn joins the mean only if the score gets no worse, so list the best
                first. This is the paper's greedy soup.

        Returns:
            The `Candidate`s that went into the mean.

        Reference:
            Wortsman et al., "Model soups: averaging weights of multiple fine-tuned models improves
            accuracy without increasing inference time", 2022, arXiv:2203.05482.
        """
        candidates = list(candidates)
        if not candidates:
            checks.reject("candidates", candidates, "one checkpoint or more")
        teams.refuse_shards(model, "`average`", "Average the checkpoints in one process")
        scorer = score_fn and (lambda model: checked_score(score_fn(model)))
        return self._reader.average(model, candidates, scorer)


def checked_score(score: Any) -> float:
    plain = plain_number(score)
    if not isinstance(plain, int | float) or isinstance(plain, bool):
        checks.reject("score", score, "one number")
    return float(plain)
