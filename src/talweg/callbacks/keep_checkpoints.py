"""The checkpoint store in `fit`."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras

from talweg._core import checks
from talweg.backend import native
from talweg.callbacks.direction import mode_of
from talweg.callbacks.preemption import Preemption, running_fit
from talweg.checkpoints import ModelSaver, model_files
from talweg.checkpoints.saver import checked_score
from talweg.checkpoints.snapshot import snapshot_writer


class KeepCheckpoints(keras.callbacks.Callback):
    """Keeps the best and latest checkpoints of a `fit`, and saves and stops on SIGTERM.

    Args:
        dir: The folder; see `talweg.checkpoints.ModelSaver`, which is at `.saver`.
        monitor: The entry of an epoch's logs to rank by.
        mode: "min", "max", or "auto" to go by the name of `monitor`.
        keep_best: How many of the best to keep; 0 for none.
        keep_latest: How many of the latest to keep; 0 for none.
        keep_every: Also keep a checkpoint for good after every so many epochs.
        save_freq: "epoch", or a number of batches after which to save the latest as well.
            Checkpoints' steps count batches then, and otherwise finished epochs.
        background: Whether to write in a thread, while training goes on.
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
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str):
            checks.reject("monitor", monitor, "the name of a metric")
        if checks.choice("mode", mode, ["auto", "min", "max"]) == "auto":
            mode = mode_of(monitor)
        self.monitor = monitor
        self.keep_every = (
            None if keep_every is None else checks.integer("keep_every", keep_every, 1)
        )
        self._period = None if save_freq == "epoch" else checks.integer("save_freq", save_freq, 1)
        self.background = checks.flag("background", background)
        self.saver = ModelSaver(dir, keep_best, keep_latest, mode=mode)
        self._ranks, self._keeps_latest = keep_best > 0, keep_latest > 0
        self._preemption = Preemption()
        self._write_in_progress: Future[Any] | None = None
        self._epochs = self._batches = 0

    @property
    def preempted(self) -> bool:
        """Whether the last `fit` was stopped by SIGTERM."""
        return self._preemption.requested

    def resume(self, model: Any) -> int:
        """Restore the latest checkpoint, and return `initial_epoch`: its finished epochs."""
        self._wait()
        resumed = self.saver.load_newest(model)
        if resumed is None:
            return 0
        candidate, manifest = resumed
        if manifest["progress"] is None:
            raise ValueError(
                f"The checkpoint {candidate.path!r} was not saved by KeepCheckpoints, so its epoch "
                "is unknown. Use `saver.resume(model)`, which returns its step."
            )
        self._batches = manifest["progress"]["batches"]
        return int(manifest["progress"]["epochs"])

    def _wait(self) -> None:
        write, self._write_in_progress = self._write_in_progress, None
        if write is not None:
            write.result()

    def _save(self, roles: list[str], score: float | None = None) -> None:
        self._wait()
        model = self.model
        model_files.ready(model, with_optimizer=True)
        if not native.is_chief(model):
            return
        progress = {"epochs": self._epochs, "batches": self._batches}
        step = self._batches if self._period else self._epochs
        if not self.background:
            self.saver.offer(model_files.writer(model, True, progress), step, roles, score)
            return
        thread = ThreadPoolExecutor(1)  # Python waits for it at exit, also after Ctrl-C
        write = snapshot_writer(model, progress)
        self._write_in_progress = thread.submit(self.saver.offer, write, step, roles, score)
        thread.shutdown(wait=False)

    def _stop(self) -> None:
        # With `keep_latest=0` there would be nothing to resume from.
        self._save(["latest" if self._keeps_latest else "kept"])
        self._wait()
        self.model.stop_training = True

    def on_train_begin(self, logs: Any = None) -> None:
        self._preemption.watch(self.model)
        self._epoch_cut_short = False
        # Callbacks are not told of `validation_freq`, under which some epochs have no score.
        self._always_validates = (running_fit(self.model) or {}).get("validation_freq", 1) == 1

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epochs, self._batches_before_epoch = epoch, self._batches

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        steps = self.params.get("steps")
        before = self._batches
        self._batches = self._batches_before_epoch + min(batch + 1, steps or batch + 1)
        if steps and batch + 1 >= steps and not self.preempted:
            return  # the epoch's own save follows
        if self.preempted:
            self._epoch_cut_short = not steps or batch + 1 < steps
            self._stop()
        elif self._period and self._batches // self._period > before // self._period:
            self._save(["latest"])

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._epoch_cut_short:
            return
        self._epochs, logs = epoch + 1, logs or {}
        score = checked_score(logs[self.monitor]) if self._ranks and self.monitor in logs else None
        roles = ["latest"] if score is None else ["latest", "best"]
        if self.keep_every and self._epochs % self.keep_every == 0:
            roles.append("kept")
        self._save(roles, score)
        if self.preempted:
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
            self._wait()
        finally:
            self._preemption.stop_watching()
