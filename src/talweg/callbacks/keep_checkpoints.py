"""The checkpoint store in `fit`."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras

from talweg._core import checks
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.callers import running_fit
from talweg.backend import processes
from talweg.callbacks.direction import AutoModeSaver
from talweg.callbacks.preemption import Preemption
from talweg.checkpoints import ModelSaver, teams
from talweg.checkpoints.loading import Checkpoint
from talweg.checkpoints.saver import checked_score
from talweg.checkpoints.saves_in_fit import SavesInFit
from talweg.engine.chain.accumulation import warn_of_pending
from talweg.engine.facade.base import RowAwareOptimizer
from talweg.engine.facade.held import held
from talweg.resuming import settings
from talweg.resuming.arguments import (
    check_model,
    check_shards,
    feed_for,
    other_callbacks,
    with_defaults,
)
from talweg.resuming.best import end_on_best
from talweg.resuming.phases import Phase, progress_of
from talweg.resuming.run import Run
from talweg.resuming.script import Script
from talweg.resuming.signals import Ending
from talweg.resuming.starting import start
from talweg.resuming.validation import Validation
from talweg.resuming.workers import Workers
from talweg.store.team import Team
from talweg.wrappers.nesting import find, innermost


class KeepCheckpoints(keras.callbacks.Callback):
    """Keeps the best and the latest checkpoints of a run, and saves and stops on a signal.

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
        keep_every: If given, a checkpoint is also kept for good after every so many epochs,
            counted over all phases.
        save_freq: "epoch" saves after each epoch. A number also saves the latest checkpoint after
            every so many batches. With a number, or with `validate_every`, the `step` of a
            checkpoint counts batches. Otherwise it counts finished epochs.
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
        self._phase = Phase()
        self._is_validating = False
        self._run: Run | None = None
        self._ending: Ending | None = None
        self._script: Script | None = None

    @property
    def preempted(self) -> bool:
        """Whether the last `fit` was stopped by a signal."""
        return self._preemption.requested or bool(self._ending and self._ending.received)

    def resume(self, model: Any) -> int:
        """Restore the latest checkpoint, for a run that gives this callback to `model.fit`.

        A setting of the model or its optimizer that the script has edited since then takes effect.

        Args:
            model: The built and compiled model to load the checkpoint into.

        Returns:
            The number of epochs that the checkpoint had finished, or 0 if there is no checkpoint.
            Pass it to `model.fit` as `initial_epoch`.
        """
        with self._newest(model) as checkpoint:
            self._script = script = self._script_of(model, {})
            if checkpoint is None:
                self._count_from(Phase(), 0)
                return 0
            progress = progress_of(checkpoint)
            self._count_from(Phase.of(checkpoint), progress["batches"])
            checkpoint.check_to_resume(model)
            script.compare_with(checkpoint)
            script.load(checkpoint)
            return int(progress["epochs"])

    def _count_from(self, phase: Phase, batches: int) -> None:
        self._phase, self._batches = phase, batches
        self.saver._folder.rank_anew_after(phase.steps_before if phase.name else None)

    def _script_of(self, model: Any, others: dict[str, Any]) -> Script:
        monitor = self.monitor if self._ranks else None
        return Script(model, self.saver.dir, others | {"monitor": monitor})

    @contextmanager
    def _newest(self, model: Any) -> Iterator[Checkpoint | None]:
        self._saves.wait()
        with self.saver._reader.newest(model) as checkpoint:
            is_weights_alone = checkpoint and not checkpoint.has_optimizer
            # A kill between the first epoch's two files leaves only the best.
            is_half_saved = is_weights_alone and self.best_weights_only and self._keeps_latest
            yield None if is_half_saved and not self.saver.latest() else checkpoint

    def fit(
        self,
        model: Any,
        x: Any,
        y: Any = None,
        *,
        seed: int = 0,
        validate_every: int | None = None,
        restore_best: bool = False,
        phase: str | None = None,
        **fit_arguments: Any,
    ) -> Any:
        """Start a run through `model.fit`, or go on with the run that is in the folder.

        However often the run is stopped, it ends on the weights of an unbroken run. A setting that
        the script has edited in between takes effect, and a warning names it. If the run has
        already finished or stopped early, this returns at once. On SIGTERM, SIGUSR1 or Ctrl-C it
        saves after the current batch, and then ends the process as that signal would.

        The history, the metrics of the current epoch and Keras's own callbacks are restored. A
        callback of your own is restored if it has the methods `get_state()` and `set_state(state)`.
        Its state may hold numbers, strings, arrays, lists, tuples and dictionaries.

        Under `jax.distributed` or `torch.distributed`, every worker makes the same call. Each takes
        its share of a batch of arrays, and all save and stop together.

        Args:
            model: A compiled Keras model.
            x: The data, of any kind that `model.fit` takes.
            y: The targets, if `x` is arrays.
            seed: The seed for shuffling. It does not affect `tf.data` or Grain, which have seeds of
                their own.
            validate_every: If given, the run also validates, ranks and saves after every so many
                batches. The history and a `patience` then count validations, not epochs.
            restore_best: Whether the model ends with the best checkpoint, in place of the last.
            phase: A name for this part of the run, such as a date. A new phase goes on from the
                latest weights and state with its own data. Its epochs, its best checkpoints and its
                callbacks start anew. A killed phase resumes, and a finished one is not repeated.
            **fit_arguments: The other arguments of `model.fit`. `initial_epoch` counts only if the
                run or the phase has no checkpoint yet.

        Returns:
            The `History` of the whole run or phase, including the epochs from before it was
            stopped. It is empty for a phase that another has followed.
        """
        check_model(model)
        if not self._keeps_latest:
            raise ValueError("`fit` goes on from the latest checkpoint. Received: keep_latest=0")
        if checks.flag("restore_best", restore_best) and not self._ranks:
            checks.reject(
                "restore_best", restore_best, "False with `keep_best=0`, which ranks none"
            )
        own: dict[str, Any] = {
            "seed": checks.integer("seed", seed),
            "validate_every": validate_every,
        }
        given = with_defaults(fit_arguments) | own
        asked, listed = Phase.named(phase), other_callbacks(fit_arguments, self)
        check_shards(model, listed, self.background)
        verbose = given["verbose"] if processes.is_chief(model) else 0
        self._preemption.requested, self.saver._writer.verbose = False, verbose
        with ExitStack() as cleanup:
            # Before any process is forked to read data, so that a signal spares it.
            self._ending = ending = Ending(is_shared=processes.count(model) > 1)
            cleanup.callback(self._end_run, model, ending)
            workers = Workers(model, ending)
            feed = feed_for(model, x, y, asked.seed_from(own["seed"]), fit_arguments)
            validation = Validation.taken_from(fit_arguments, validate_every).among(workers)
            if workers.shares:
                feed.share_out(workers.shares)
                cleanup.enter_context(workers.shares.fed_as_they_are())
            self._always_validates = validation.epochs == 1
            params = {"epochs": given["epochs"], "verbose": verbose}
            run = Run(
                model, feed, validation, workers, listed, self, self._save_within_epoch, **params
            )
            self._script = script = self._script_of(model, settings.of_run(given, run))
            opened = cleanup.enter_context(ExitStack())
            run.phase, run.epoch = asked, given["initial_epoch"]
            checkpoint = opened.enter_context(self._newest(model))
            x, epoch = start(run, script, self.saver, checkpoint, opened.close)
            self._count_from(run.phase, run.batches)
            if getattr(x, "workers", 0):  # they would keep what Keras peeks at, to serve it again
                keras_private.build_as_fit_would(model, feed.sample())
            workers.agree()
            self._end_if_signalled()  # there is nothing new to save yet
            self._run, fit_arguments["initial_epoch"] = run, epoch
            history = model.fit(x, callbacks=run, shuffle=False, **fit_arguments)
            with workers.team.together():
                self._saves.wait()
            workers.agree()
        ending.deliver()
        if not find(model.optimizer, RowAwareOptimizer):  # which warns by itself
            warn_of_pending(held(innermost(model.optimizer)[0]).stage)
        if restore_best:
            end_on_best(run, self.saver, self.monitor)
            script.record()  # the rate that this has loaded is no edit for the next call
        return history

    def _end_run(self, model: Any, ending: Ending) -> None:
        self._run = self._script = None
        keras_private.begin_fit_at(model, None)
        try:
            self._saves.wait()
        finally:
            ending.stop_watching()

    def _save(self, roles: list[str], score: float | None = None) -> None:
        model, run = self.model, self._run
        progress = {"epochs": self._epochs, "batches": self._batches} | self._phase.for_manifest()
        count = self._batches if self._period or (run and run.validation.every) else self._epochs
        if self._script:
            progress["settings"] = self._script.record()
        self._saves.save(
            model,
            self._phase.steps_before + count,
            roles,
            score,
            progress=progress,
            run_state=run and run.state(),
            in_background=self.background,
            best_weights_only=self.best_weights_only,
            team=self._team(),
        )

    def _team(self) -> Team:
        """A plain callback may have been given to the first worker alone."""
        return self._run.workers.team if self._run else Team()

    def _save_within_epoch(self, logs: dict[str, Any] | None = None) -> None:
        score = None if logs is None else self._score_in(logs)
        self._save(["latest"] if score is None else ["latest", "best"], score)
        self._end_if_signalled()
        if logs is not None:
            self._check_monitor(logs, is_validated=True)

    def _score_in(self, logs: dict[str, Any]) -> float | None:
        self._settle_ranking(logs)
        return checked_score(logs[self.monitor]) if self._ranks and self.monitor in logs else None

    def _check_monitor(self, logs: dict[str, Any], is_validated: bool) -> None:
        is_expected = is_validated or not self.monitor.startswith("val_")
        if self._ranks and is_expected and self.monitor not in logs:
            self.on_train_end()
            raise ValueError(
                f"The logs have no such entry, only {sorted(logs)}. "
                f"Received: monitor={self.monitor!r}"
            )

    def _stop(self) -> None:
        # With `keep_latest=0` there would be nothing to resume from.
        self._save(["latest" if self._keeps_latest else "kept"])
        self._saves.wait()
        self.model.stop_training = True

    def _end_if_signalled(self) -> None:
        if self._ending and self._ending.received:
            with self._team().together():
                self._saves.wait()
                if run := self._run:
                    where = f"batch {run.place.batch} of " if run.place.batch else ""
                    run.say(
                        f"{self._ending.received.name}: saved {self.saver.latest()[0].path!r}, "
                        f"after {where}epoch {run.epoch + 1}. Run the script again to go on."
                    )
            self._ending.deliver()

    def _settle_ranking(self, logs: Any) -> None:
        try:
            # Only once, as on JAX each read of `model` fetches the whole state.
            if isinstance(self.saver, AutoModeSaver) and not self.saver.is_settled:
                self.saver.settle(self.model, logs or {})
            if self._script:
                self._script.refuse_another_monitor()
        except ValueError:
            self.on_train_end()
            raise

    def on_train_begin(self, logs: Any = None) -> None:
        self._epoch_cut_short = self._is_validating = False
        if self._run is None:
            teams.refuse_shards(self.model, "The plain callback", "Use `KeepCheckpoints.fit`")
            self._phase.refuse_training_without_name(self.saver.dir)
            self._ending, self.saver._writer.verbose = None, (self.params or {}).get("verbose", 1)
            if self._script is None or self._script.model is not self.model:
                self._script = self._script_of(self.model, {})
            self._preemption.watch(self.model)
            # Callbacks are not told of `validation_freq`, under which some epochs have no score.
            fit = running_fit(self.model)
            self._always_validates = fit is None or fit.validation_freq == 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        done_before = self._run.place.batch if self._run else 0
        self._epochs, self._batches_before_epoch = epoch, self._batches - done_before

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._settle_ranking(logs)
        steps, before = self.params.get("steps"), self._batches
        self._batches = self._batches_before_epoch + min(batch + 1, steps or batch + 1)

        def is_due(period: int | None) -> bool:
            return bool(period and self._batches // period > before // period)

        if run := self._run:
            run.workers.agree(run.feed.has_more(batch + 1))
            run.batches, run.is_validation_due = self._batches, is_due(run.validation.every)
            is_wanted = run.is_validation_due or is_due(self._period) or self.preempted
            # After the last batch, and when a callback stops the run, the epoch's own save follows.
            if is_wanted and run.feed.has_more(batch + 1) and not self.model.stop_training:
                if run.is_validation_due:
                    run.validate_within_epoch(logs)
                else:
                    self._save_within_epoch()
        elif self.preempted:
            self._epoch_cut_short = not steps or batch + 1 < steps
            self._stop()
        elif is_due(self._period) and not (steps and batch + 1 >= steps):
            self._save(["latest"])

    def on_test_begin(self, logs: Any = None) -> None:
        if self._run is None and not self.preempted and (fit := running_fit(self.model)):
            # `SwapEMAWeights` may have swapped those, which a plain resume would not undo.
            has_ema = any(each.use_ema for each in innermost(self.model.optimizer))
            self._is_validating = fit.is_validating and not has_ema

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._is_validating and self.preempted:  # the notice may not last until the end
            self._is_validating, self._epochs = False, self._epochs + 1
            self._stop()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._is_validating = False
        if self._epoch_cut_short:
            return
        if self._run:
            self._run.workers.agree()
        self._epochs, logs = epoch + 1, logs or {}
        score = self._score_in(logs)
        roles = ["latest"] if score is None else ["latest", "best"]
        if self.keep_every and (self._phase.epochs_before + self._epochs) % self.keep_every == 0:
            roles.append("kept")
        self._save(roles, score)
        self._end_if_signalled()
        if self._preemption.requested:
            if not self._keeps_latest:
                self._stop()
            self.model.stop_training = True
        self._check_monitor(logs, self._always_validates or any(n.startswith("val_") for n in logs))

    def on_train_end(self, logs: Any = None) -> None:
        self._script = None
        try:
            self._saves.wait()
        finally:
            self._preemption.stop_watching()
