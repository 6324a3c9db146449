"""One call of Keras's `fit` that carries a run on from a checkpoint."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import keras

from talweg._core.building import build_from_batch
from talweg._core.notices import Notices
from talweg.checkpoints import plain_state
from talweg.checkpoints.loading import Checkpoint
from talweg.resuming import callback_state, pipelines, randomness
from talweg.resuming.feed import Feed


class Run(keras.callbacks.CallbackList):
    """The callbacks of a `fit` whose first epoch may begin in its middle.

    They are told the batches' numbers in the whole epoch. The saved state is put back only once
    they have begun what had already begun, as they may reset or change it then.

    Args:
        keeper: It comes last, so that it saves what the others have done.
    """

    def __init__(
        self, model: Any, feed: Feed, listed: Sequence[Any], keeper: Any, epochs: int, verbose: Any
    ) -> None:
        super().__init__(list(listed), add_history=True, add_progbar=verbose != 0)
        callback_state.check(self.callbacks)
        others = self.callbacks
        # Keras decides from the whole list whether batches may be reported in other threads.
        super().__init__(
            [*others, keeper], model=model, verbose=verbose, epochs=epochs, steps=feed.steps
        )
        self._others, self.feed, self._trained = others, feed, model
        self.batch = 0
        self.is_over = self._is_leaving_epoch = False
        self._last_logs: Any = None
        self._restore: Callable[[], None] | None = None
        self._epoch = self._skipped = 0
        self._quiet = ExitStack()
        self._torch_seed = randomness.torch_seed()

    def state(self, is_within_epoch: bool, logs: Any) -> dict[str, Any]:
        return {
            "batch": self.batch if is_within_epoch else 0,
            "steps": self.feed.steps,
            "has_stopped": not is_within_epoch and bool(self._trained.stop_training),
            "logs": None if is_within_epoch else logs,
            "first_batches": self.feed.first_batches,
            "randomness": randomness.get_state(),
            "torch_seed": self._torch_seed,
            "callbacks": callback_state.get_states(self._others),
        }

    def go_on_from(self, checkpoint: Checkpoint, epoch: int, close: Callable[[], Any]) -> Any:
        """Returns the `x` for Keras's `fit`. `close` is called once the checkpoint is loaded."""
        contents, model = checkpoint.contents, self._trained
        state = plain_state.unpacked(contents.details.get("run"), contents.arrays)
        if state is None:
            Notices().warn(
                f"{checkpoint.candidate.path!r} was not saved by `KeepCheckpoints.fit`, so the run "
                f"goes on from the first batch after epoch {epoch}, and its callbacks start afresh."
            )
        else:
            self._take_place(state, checkpoint)
        self.is_over |= epoch >= self.params["epochs"]
        if self.is_over:  # so there is no place to find
            self.feed.first_batches = {}
        x = self.feed.start(0, 0) if self.is_over else self.feed.start(epoch, self.batch)
        is_short_of_metrics = len(model.metrics_variables) < len(
            contents.details.get("metrics", ())
        )
        if not model.built or (self.batch and is_short_of_metrics):
            build_from_batch(model, pipelines.preprocessed(model, self.feed.sample()))
        checkpoint.check_to_resume(model)
        callback_state.before_resuming(self._others)

        def restore() -> None:
            checkpoint.load(model)
            if self.batch and not checkpoint.has_metrics_of(model):
                Notices().warn("The metrics have changed, so this epoch's cover only its rest.")
            if state is not None:
                callback_state.set_states(self._others, state["callbacks"])
                randomness.set_state(state["randomness"])
            close()

        self._restore = restore
        return x

    def _take_place(self, state: dict[str, Any], checkpoint: Checkpoint) -> None:
        if state["batch"] and state["steps"] != self.feed.steps:
            raise ValueError(
                f"{checkpoint.candidate.path!r} was saved after batch {state['batch']} of an epoch "
                f"of {state['steps']}, and now an epoch has {self.feed.steps}. Pass the same data, "
                "`batch_size` and `steps_per_epoch`."
            )
        self.batch, self.is_over = state["batch"], state["has_stopped"]
        self.feed.first_batches, self._last_logs = state["first_batches"], state["logs"]
        self._torch_seed = state["torch_seed"]

    def _restore_if_due(self) -> None:
        restore, self._restore = self._restore, None
        if restore:
            restore()

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        if not self.batch:
            self._restore_if_due()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch, self._skipped = epoch, self.batch
        super().on_epoch_begin(epoch, logs)
        self._restore_if_due()
        self.feed.begin_epoch(epoch, self._skipped)

    def _seed_torch(self, moment: str) -> None:
        """Dropout draws from the device's generator, and Keras's data loaders do in between."""
        if keras.backend.backend() == "torch":
            place = self._epoch, self.batch, moment
            randomness.seed_torch(randomness.seed_for(self._torch_seed, *place))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.feed.has_more(self._skipped + batch):
            # Keras takes this for the end of the data. A step that found none would still move
            # TensorFlow's seeds, and on JAX undo what callbacks have assigned since the last.
            raise StopIteration
        self._seed_torch("batch")
        with randomness.one_at_a_time:
            super().on_train_batch_begin(self._skipped + batch, logs)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.batch = self._skipped + batch + 1
        with randomness.one_at_a_time:
            super().on_train_batch_end(self._skipped + batch, logs)
        if not self.feed.has_more(self.batch):
            # Before 3.16, Keras warns of an epoch that is shorter than the one announced.
            self._quiet.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Your input ran out of data")
        # On torch, Keras fails if it goes on after an execution that had too few batches.
        was_short = keras.backend.backend() == "torch" and not self.feed.has_more(self.batch - 1)
        if was_short and not self._trained.stop_training:
            self._trained.stop_training = self._is_leaving_epoch = True

    def _after_last_batch(self) -> None:
        self._quiet.close()
        if self._is_leaving_epoch:
            self._trained.stop_training = self._is_leaving_epoch = False

    def on_test_begin(self, logs: Any = None) -> None:
        self._after_last_batch()
        self._seed_torch("test")
        super().on_test_begin(logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._after_last_batch()
        self._seed_torch("end")
        self.batch = 0
        super().on_epoch_end(epoch, logs)

    def on_train_end(self, logs: Any = None) -> None:
        self._restore_if_due()
        super().on_train_end(logs or self._last_logs)
