"""The checkpoint store in `fit`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.callers import running_fit
from talweg.backend import native
from talweg.callbacks.direction import AutoModeSaver
from talweg.callbacks.preemption import Ending, Preemption
from talweg.checkpoints import ModelSaver
from talweg.checkpoints.loading import Checkpoint
from talweg.checkpoints.saver import checked_score
from talweg.checkpoints.saves_in_fit import SavesInFit
from talweg.resuming.arguments import feed_for
from talweg.resuming.run import Run


class KeepCheckpoints(keras.callbacks.Callback):
    """Keeps the best and the latest checkpoints of a run, and saves and stops on SIGTERM.

    There are two ways to use it. Call its own `fit` in place of the model's, and a run that was
    stopped goes on by itself when you start the script again. Or give it to `model.fit` as a
    callback, together with `initial_epoch=keeper.resume(model)`.

    Its attribute `saver` is the `talweg.checkpoints.ModelSaver` that lists, restores and exports
    the checkpoints.

    Args:
        dir: The folder for the checkpoints. With the extra `remote`, it may be an fsspec URL such
            as "s3://bucket/run".
        monitor: The entry in an epoch's logs by which the checkpoints are ranked.
        mode: "min" if a lower score is better, or "max" if a higher one is. "auto" works that out
            for `monitor`, and raises an error if it cannot.
        keep_best: How many of the best checkpoints to keep. With 0, none are ranked.
        keep_latest: How many of the latest checkpoints to keep, or 0 for none.
        keep_every: If given, a checkpoint is also kept for good after every so many epochs.
        save_freq: "epoch" saves after each epoch. A number also saves the latest checkpoint after
            every so many batches. With a number, the `step` of a checkpoint counts batches.
            Otherwise it counts finished epochs.
        background: Whether files are written in a thread while training goes on. A failed write
            then raises its error at the next save, or at the end of training.
        incremental: Whether to write only the rows and tensors that have changed. Such a checkpoint
            is not a Keras file by itself, but `saver.export` makes one of it.
        best_weights_only: Whether the best checkpoints are kept without the optimizer's state.
        save_format: "keras", or "weights" for a model that has no config.

    Example:
        The loss is 1 in the first epoch, and a quarter of that in the second.

        >>> layer = keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")
        >>> model = keras.Sequential([keras.Input((1,)), layer])
        >>> model.compile(talweg.optimizers.SGD(0.25), "mse")
        >>> keeper = talweg.callbacks.KeepCheckpoints("run", monitor="loss", keep_best=1)
        >>> history = keeper.fit(model, np.ones((4, 1)), np.ones(4), epochs=2, verbose=0)
        >>> [(best.step, best.score) for best in keeper.saver.best()]
        [(2, 0.25)]
    """

    def __init__(
        self,
        dir: str | os.PathLike[str],
        monitor: str = "val_loss",
        mode: str = "auto",
        keep_best: int = 5,
        keep_latest: int = 1,
        keep_every: int | None = None,
        save_freq: str | int = "epoch",
        background: bool = False,
        incremental: bool = False,
        best_weights_only: bool = False,
        save_format: str = "keras",
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str):
            checks.reject("monitor", monitor, "the name of a metric")
        checks.choice("mode", mode, ["auto", "min", "max"])
        self.monitor = monitor
        self.keep_every = (
            None if keep_every is None else checks.integer("keep_every", keep_every, 1)
        )
        self._period = None if save_freq == "epoch" else checks.integer("save_freq", save_freq, 1)
        self.background = checks.flag("background", background)
        self.best_weights_only = checks.flag("best_weights_only", best_weights_only)
        options: dict[str, Any] = {"keep_best": keep_best, "keep_latest": keep_latest}
        options |= {"save_format": save_format, "incremental": incremental}
        if mode == "auto":
            self.saver: ModelSaver = AutoModeSaver(dir, monitor, **options)
        else:
            self.saver = ModelSaver(dir, mode=mode, **options)
        self._ranks, self._keeps_latest = keep_best > 0, keep_latest > 0
        self._preemption = Preemption()
        self._saves = SavesInFit(self.saver._writer)
        self._epochs = self._batches = 0
        self._run: Run | None = None
        self._ending: Ending | None = None

    @property
    def preempted(self) -> bool:
        """Whether the last `fit` was stopped by SIGTERM."""
        return self._preemption.requested or bool(self._ending and self._ending.received)

    def resume(self, model: Any) -> int:
        """Restore the latest checkpoint, for a run that gives this callback to `model.fit`.

        Args:
            model: The built and compiled model to load the checkpoint into.

        Returns:
            The number of epochs that the checkpoint had finished, or 0 if there is no checkpoint.
            Pass it to `model.fit` as `initial_epoch`.
        """
        with self._newest(model) as checkpoint:
            if checkpoint is None:
                return 0
            epoch = self._take_progress(checkpoint)
            checkpoint.check_to_resume(model)
            checkpoint.load(model)
            return epoch

    @contextmanager
    def _newest(self, model: Any) -> Iterator[Checkpoint | None]:
        self._saves.wait()
        with self.saver._reader.newest(model) as checkpoint:
            is_weights_alone = checkpoint and not checkpoint.has_optimizer
            # A kill between the first epoch's two files leaves only the best.
            is_half_saved = is_weights_alone and self.best_weights_only and self._keeps_latest
            yield None if is_half_saved and not self.saver.latest() else checkpoint

    def _take_progress(self, checkpoint: Checkpoint) -> int:
        candidate, manifest = checkpoint.candidate, checkpoint.contents.manifest
        if manifest["progress"] is None:
            raise ValueError(
                f"The checkpoint {candidate.path!r} was not saved by KeepCheckpoints, so its epoch "
                "is unknown. Use `saver.resume(model)`, which returns its step."
            )
        self._batches = manifest["progress"]["batches"]
        return int(manifest["progress"]["epochs"])

    def fit(self, model: Any, x: Any, y: Any = None, *, seed: int = 0, **fit_arguments: Any) -> Any:
        """Start a run through `model.fit`, or go on with the run that is in the folder.

        However often the run is stopped, it ends on the weights of an unbroken run. If the run has
        already finished or stopped early, this returns at once. On SIGTERM or Ctrl-C it saves after
        the current batch, and then ends the process as that signal would.

        The history, the metrics of the current epoch and Keras's own callbacks are restored. A
        callback of your own is restored if it has the methods `get_state()` and `set_state(state)`.
        Its state may hold numbers, strings, arrays, lists, tuples and dictionaries.

        Args:
            model: A compiled Keras model.
            x: The data, as arrays, a `PyDataset`, a `tf.data.Dataset` or a `DataLoader`.
            y: The targets, if `x` is arrays.
            seed: The seed for shuffling. It does not affect a `tf.data.Dataset`, which has seeds of
                its own.
            **fit_arguments: The other arguments of `model.fit`. `initial_epoch` counts only if the
                folder has no checkpoint yet.

        Returns:
            The `History` of the whole run, including the epochs from before it was stopped.
        """
        if not isinstance(model, keras.Model) or not model.compiled:
            checks.reject("model", model, "a compiled Keras model")
        if not self._keeps_latest:
            raise ValueError("`fit` goes on from the latest checkpoint. Received: keep_latest=0")
        if native.process_count(model) > 1:
            raise NotImplementedError(
                "`KeepCheckpoints.fit` runs in one process. With several, give the callback to "
                "`model.fit`, after `resume`."
            )
        feed = feed_for(model, x, y, checks.integer("seed", seed), fit_arguments)
        listed = keras.tree.flatten(fit_arguments.pop("callbacks", None) or [])
        epochs, verbose = fit_arguments.get("epochs", 1), fit_arguments.get("verbose", "auto")
        run = Run(model, feed, [c for c in listed if c is not self], self, epochs, verbose)
        self._always_validates = fit_arguments.get("validation_freq", 1) == 1
        self._preemption.requested, self.saver._writer.verbose = False, verbose
        with ExitStack() as cleanup:
            # Before any worker is forked, so that Ctrl-C spares it.
            self._ending = ending = Ending()
            cleanup.callback(self._end_run, ending)
            opened = cleanup.enter_context(ExitStack())
            if checkpoint := opened.enter_context(self._newest(model)):
                epoch = self._take_progress(checkpoint)
                x = run.go_on_from(checkpoint, epoch, opened.close)
            else:
                self._batches, epoch = 0, fit_arguments.get("initial_epoch", 0)
                x = feed.start(epoch, 0)
            if getattr(x, "workers", 0):  # they would keep what Keras peeks at, to serve it again
                keras_private.build_as_fit_would(model, feed.sample())
            self._end_if_signalled()  # there is nothing new to save yet
            self._run = run
            fit_arguments["initial_epoch"] = epochs if run.is_over else epoch
            history = model.fit(x, callbacks=run, shuffle=False, **fit_arguments)
        ending.deliver()
        return history

    def _end_run(self, ending: Ending) -> None:
        self._run = None
        try:
            self._saves.wait()
        finally:
            ending.stop_watching()

    def _save(self, roles: list[str], score: float | None = None, run_state: Any = None) -> None:
        self._saves.save(
            self.model,
            self._batches if self._period else self._epochs,
            roles,
            score,
            progress={"epochs": self._epochs, "batches": self._batches},
            run_state=run_state,
            in_background=self.background,
            best_weights_only=self.best_weights_only,
        )

    def _stop(self) -> None:
        # With `keep_latest=0` there would be nothing to resume from.
        self._save(["latest" if self._keeps_latest else "kept"])
        self._saves.wait()
        self.model.stop_training = True

    def _end_if_signalled(self) -> None:
        if self._ending and self._ending.received:
            self._saves.wait()
            self._ending.deliver()

    def _settle_mode(self, logs: Any) -> None:
        if isinstance(self.saver, AutoModeSaver):
            try:
                self.saver.settle(self.model, logs or {})
            except ValueError:
                self.on_train_end()
                raise

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch_cut_short = False
        if self._run is None:
            self._ending, self.saver._writer.verbose = None, (self.params or {}).get("verbose", 1)
            self._preemption.watch(self.model)
            # Callbacks are not told of `validation_freq`, under which some epochs have no score.
            fit = running_fit(self.model)
            self._always_validates = fit is None or fit.validation_freq == 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        done_before = self._run.batch if self._run else 0
        self._epochs, self._batches_before_epoch = epoch, self._batches - done_before

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._settle_mode(logs)
        steps, before = self.params.get("steps"), self._batches
        self._batches = self._batches_before_epoch + min(batch + 1, steps or batch + 1)
        is_due = bool(self._period and self._batches // self._period > before // self._period)
        if self._run:
            # After the last batch, and when a callback stops the run, the epoch's own save follows.
            is_wanted = is_due or self.preempted
            if is_wanted and self._run.feed.has_more(batch + 1) and not self.model.stop_training:
                self._save(["latest"], run_state=self._run.state(True, logs))
                self._end_if_signalled()
        elif self.preempted:
            self._epoch_cut_short = not steps or batch + 1 < steps
            self._stop()
        elif is_due and not (steps and batch + 1 >= steps):
            self._save(["latest"])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._epoch_cut_short:
            return
        self._settle_mode(logs)
        self._epochs, logs = epoch + 1, logs or {}
        score = checked_score(logs[self.monitor]) if self._ranks and self.monitor in logs else None
        roles = ["latest"] if score is None else ["latest", "best"]
        if self.keep_every and self._epochs % self.keep_every == 0:
            roles.append("kept")
        self._save(roles, score, self._run and self._run.state(False, logs))
        self._end_if_signalled()
        if self._preemption.requested:
            if not self._keeps_latest:
                self._stop()
            self.model.stop_training = True
        validated = self._always_validates or any(name.startswith("val_") for name in logs)
        if self._ranks and score is None and (validated or not self.monitor.startswith("val_")):
            self.on_train_end()
            raise ValueError(
                f"The logs have no such entry, only {sorted(logs)}. "
                f"Received: monitor={self.monitor!r}"
            )

    def on_train_end(self, logs: Any = None) -> None:
        try:
            self._saves.wait()
        finally:
            self._preemption.stop_watching()
