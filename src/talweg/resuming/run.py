"""One call of Keras's `fit` that carries a run on from a checkpoint."""

import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import keras

from talweg._core import keras_versions
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.callers import running_fit
from talweg.backend import Variable
from talweg.checkpoints.capturing import recurrent_states
from talweg.checkpoints.manifest import seed_variables
from talweg.resuming import callback_state, randomness, reports
from talweg.resuming.feed import Feed
from talweg.resuming.phases import Phase
from talweg.resuming.spent_rates import SpentRates
from talweg.resuming.validation import Validation
from talweg.resuming.workers import Workers


@dataclass
class Place:
    """Where a run is in its epoch.

    Attributes:
        batch: How many are done; 0 between two epochs.
        validation_due: "batch" or "epoch", from the end of that until it has been validated.
        logs: Of that batch or epoch; or else those of the latest epoch, between two.
    """

    batch: int = 0
    validation_due: str | None = None
    logs: Any = None
    has_stopped: bool = False


class Run(keras.callbacks.CallbackList):
    """The callbacks of a `fit` whose first epoch may begin in its middle, and its validation.

    They are told the batches' numbers in the whole epoch. The saved state is put back only once
    they have begun what had already begun, as they may reset or change it then.

    Args:
        keeper: It comes last, so that it saves what the others have done.
        save: Saves within an epoch, by the scores if it gets some. After a signal it never returns.

    Attributes:
        batches: Those done in all epochs of the phase, which the keeper counts.
        is_passed_over: Whether a phase before the folder's newest was asked for.
        restore: Loads the checkpoint, if there is one.
    """

    def __init__(
        self,
        model: Any,
        feed: Feed,
        validation: Validation,
        workers: Workers,
        listed: Sequence[Any],
        keeper: Any,
        save: Callable[[dict[str, Any] | None], None],
        **params: Any,
    ) -> None:
        super().__init__(list(listed), add_history=True, add_progbar=params["verbose"] != 0)
        callback_state.check(others := self.callbacks)
        # Keras decides from the whole list whether batches may be reported in other threads.
        super().__init__([*others, keeper], model=model, steps=feed.steps, **params)
        self.others, self.feed, self.validation = others, feed, validation
        self.workers, self._keeper, self._save = workers, keeper, save
        self._trained = model  # on JAX, each read of `self.model` fetches the whole state
        self.epoch = self.batches = self._skipped = 0
        self.place, self.torch_seed = Place(), workers.team.first(randomness.torch_seed)
        self.phase, self.is_passed_over, self._spent_rates = Phase(), False, SpentRates()
        self.restore: Callable[[], None] = lambda: None
        self.is_validation_due = self._is_leaving_epoch = self._is_after_report = False
        self._scores: dict[str, Any] | None = None
        self._put_back: Callable[[], None] = lambda: None
        self._leave_validation: Callable[[], None] = lambda: None
        self._quiet = ExitStack()

    def state(self) -> dict[str, Any]:
        place, has_stopped = self.place, bool(self._trained.stop_training)
        return vars(place) | {
            "has_stopped": has_stopped,
            "earlier_phases": self.phase.earlier,
            "steps": self.feed.steps,
            "first_batches": self.feed.first_batches,
            "randomness": randomness.get_state(),
            "torch_seed": self.torch_seed,
            "callbacks": callback_state.get_states(self.others),
            **self.workers.states(self.feed),
        }

    def say(self, message: str) -> None:
        """On a line of its own, also if the progress bar has begun one."""
        if verbose := self.params["verbose"]:
            is_after_bar = verbose != 2 and self.place.batch > self._skipped
            print("\n" * is_after_bar + message, flush=True)

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        place, model = self.place, self._trained
        if place.batch:
            self._skipped = place.batch
            super().on_epoch_begin(self.epoch)
        self.restore()
        if not place.batch:
            return
        # What is left of the epoch may have no batch, which Keras's own loop cannot do.
        model.stop_training, self._is_after_report = place.has_stopped, True
        due, logs = place.validation_due, place.logs
        if due == "batch":
            self.validate_within_epoch(logs)
        if due == "epoch" or model.stop_training:
            self.is_validation_due = due == "epoch"
            self.on_epoch_end(self.epoch, logs)
            last = self.params["epochs"] if model.stop_training else self.epoch + 1
            keras_private.begin_fit_at(model, last)
        else:
            self._put_back = _keeping(model.metrics_variables)  # Keras is about to reset them

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.epoch, self._skipped = epoch, self.place.batch
        self.place.logs = None
        if self._skipped:
            self._put_back()
        else:
            super().on_epoch_begin(epoch, logs)
        self.feed.begin_epoch(epoch, self._skipped, running_fit(self._trained))

    def _seed_torch(self, moment: str) -> None:
        """Dropout draws from the device's generator, and Keras's data loaders do in between."""
        if keras.backend.backend() == "torch":
            rank = self.workers.team.rank
            place = self.epoch, self.place.batch, f"{moment} of {rank}" if rank else moment
            randomness.seed_torch(randomness.seed_for(self.torch_seed, *place))

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if not self.feed.has_more(self._skipped + batch):
            # Keras takes this for the end of the data. A step that found none would still move
            # TensorFlow's seeds, and on JAX undo what callbacks have assigned since the last.
            raise StopIteration
        if self._is_after_report:
            reports.go_on_training(self.others, self.epoch)
        self._scores, self._is_after_report = None, False
        self._seed_torch("batch")
        with randomness.one_at_a_time:
            super().on_train_batch_begin(self._skipped + batch, logs)
        self._spent_rates.before_batch(self._trained, self.phase, self.batches)
        self.workers.before_batch()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.workers.after_batch(was_training=True)
        done = self.place.batch = self._skipped + batch + 1
        with randomness.one_at_a_time:
            super().on_train_batch_end(done - 1, logs)
        if not self.feed.has_more(done):
            # Before 3.16, Keras warns of an epoch that is shorter than the one announced.
            self._quiet.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Your input ran out of data")
        # On torch, Keras fails if it goes on after an execution that had too few batches.
        was_short = keras.backend.backend() == "torch" and not self.feed.has_more(done - 1)
        if was_short and not self._trained.stop_training:
            self._trained.stop_training = self._is_leaving_epoch = True

    def validate_within_epoch(self, logs: dict[str, Any]) -> None:
        self._scores = self._validate("batch", logs)
        self._put_back()
        if keras.backend.backend() == "torch":
            self._trained.train()
        logs = logs | self._scores | {"batches": self.batches}
        scores = " - ".join(f"{name}: {_shown(score)}" for name, score in self._scores.items())
        self.say(f"After {self.batches} batches: {scores}")
        followers = list(filter(reports.follows_validations, self.others))
        reports.report(followers, self._trained.history, self.epoch, logs, ends_epoch=False)
        self.is_validation_due, self._is_after_report = False, True
        self.workers.agree()
        if not self._trained.stop_training:  # else the epoch's own save follows
            self._save(logs)

    def _validate(self, after: str, logs: dict[str, Any]) -> dict[str, Any]:
        """Until it is done, a signal saves the run as it was before."""
        model, place = self._trained, self.place
        keras_versions.sync_state(model)
        self._put_back = _keeping(model.metrics_variables)
        put_back_seeds = _keeping([*seed_variables(model), *recurrent_states(model)])
        generators = randomness.get_state()

        def leave() -> None:
            keras_versions.sync_state(model)
            self._put_back()
            put_back_seeds()
            randomness.set_state(generators)
            self._save(None)

        place.validation_due, place.logs, self._leave_validation = after, _plain(logs), leave
        if self._keeper.preempted:
            leave()
        self._seed_torch("test")
        scores = self.validation.scores(model, self)
        place.validation_due = place.logs = None
        return scores

    def on_test_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.place.validation_due:
            self.workers.agree()
            if self._keeper.preempted:
                self._leave_validation()
        super().on_test_batch_begin(batch, logs)
        self.workers.before_batch()

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self.workers.after_batch(was_training=False)
        super().on_test_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._quiet.close()
        if self._is_leaving_epoch:
            self._trained.stop_training = self._is_leaving_epoch = False
        listed = self.others
        if self._scores is not None:  # the validation after the last batch has stopped the run
            logs.update(self._scores)
            listed = [each for each in listed if not reports.follows_validations(each)]
        elif self.is_validation_due or self.validation.follows_epoch(epoch):
            logs.update(self._validate("epoch", logs))
        self._seed_torch("end")
        self.place, self.is_validation_due = Place(logs=_plain(logs)), False
        if self.validation.every:
            logs = self.place.logs | {"batches": self.batches}
            reports.report(listed, self._trained.history, epoch, logs, ends_epoch=True)
            self._keeper.on_epoch_end(epoch, logs)
        else:
            super().on_epoch_end(epoch, logs)
        self._spent_rates.after_epoch(self._trained, self.phase, epoch + 1, self.batches)

    def on_train_end(self, logs: Any = None) -> None:
        super().on_train_end(logs or self.place.logs)


def _keeping(variables: Sequence[Variable]) -> Callable[[], None]:
    """The function that gives them their present values again."""
    values = [variable.numpy().copy() for variable in variables]

    def put_back() -> None:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)

    return put_back


def _plain(logs: Any) -> dict[str, Any]:
    """As Keras gives them to a callback."""
    plain: dict[str, Any] = {}
    taker = keras.callbacks.LambdaCallback(on_epoch_end=lambda _, given: plain.update(given))
    keras.callbacks.CallbackList([taker]).on_epoch_end(0, logs)
    return plain


def _shown(score: Any) -> str:
    return f"{score:.4g}" if isinstance(score, float) else str(score)
