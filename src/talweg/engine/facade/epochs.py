"""A count of epochs that an optimizer's schedule sees in place of its steps."""

from typing import Any

from talweg._core import checks
from talweg._core.variables import plain_number
from talweg.backend import Variable
from talweg.engine.chain.epochs import EpochStage
from talweg.engine.facade.base import RowAwareOptimizer


class EpochCounting(RowAwareOptimizer):
    """What `EpochClock` and `EpochAdam` share."""

    def start_counting(self, steps_per_epoch: int | None) -> None:
        """Put the stage that counts before the one that the optimizer has."""
        if steps_per_epoch is not None:
            steps_per_epoch = checks.integer("steps_per_epoch", steps_per_epoch, minimum=1)
        self.steps_per_epoch = steps_per_epoch
        self._epochs = self.add_counter("epochs")
        self._was_driven = False
        self._stage = EpochStage(self._supplies(), self._stage, self._epochs)

    def _configure(self) -> None:
        super()._configure()
        if isinstance(self._stage, EpochStage):  # else the constructor is still at work
            self._stage.steps_per_epoch = self.steps_per_epoch

    def _accept_setting(self, name: str, old: Any) -> None:
        if name != "steps_per_epoch":
            super()._accept_setting(name, old)
        elif self.steps_per_epoch is not None:
            checks.integer(name, self.steps_per_epoch, minimum=1)

    @property
    def epochs(self) -> Variable:
        """The number of finished epochs. It can be set, and is saved with the model."""
        return self._epochs

    @epochs.setter
    def epochs(self, value: Any) -> None:
        self._epochs.assign(checks.integer("epochs", plain_number(value)))

    def finish_epoch(self) -> None:
        """Move the schedule on by one epoch."""
        self._epochs.assign(self._epochs + 1)
        self._was_driven = True

    def end_fit(self, variables: list[Variable]) -> None:
        super().end_fit(variables)
        moved = int(self._epochs.numpy()) > 0 if self.steps_per_epoch else self._was_driven
        self._was_driven = False
        if not moved:
            self._notices.warn(
                f"The epoch clock of {self.name!r} did not move during `fit`, so its schedule "
                f"stood at epoch {int(self._epochs.numpy())}. Pass `fit` the callback "
                "`talweg.callbacks.AdvanceEpoch()`, or set the right `steps_per_epoch`."
            )
