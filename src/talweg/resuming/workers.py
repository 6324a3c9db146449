"""What keeps the workers of a run in step, and the state that each has for itself."""

from typing import Any

import numpy as np

from talweg._core import memory
from talweg._core.keras_hooks import keras_private
from talweg.backend import Variable, processes
from talweg.checkpoints import teams
from talweg.checkpoints.capturing import recurrent_states
from talweg.checkpoints.manifest import seed_variables
from talweg.resuming import randomness
from talweg.resuming.feed import Feed, digest_of
from talweg.resuming.shares import Shares
from talweg.resuming.signals import Ending


class Workers:
    """One worker's part in a run. If it is alone, all of this does nothing.

    Attributes:
        shares: None if it is alone.
    """

    def __init__(self, model: Any, ending: Ending) -> None:
        self._model, self._ending, self.team = model, ending, teams.of_all()
        self.shares = Shares(model) if self.team.size > 1 else None
        self._has_own_variables = bool(self.shares) and processes.have_own_variables
        self._metrics_before: list[Any] | None = None
        self._layer_state: list[Variable] | None = None

    def agree(self, has_more: bool = True) -> None:
        """A signal to one of them, or a callback that stops one, counts for all from here on."""
        if not self.shares:
            return
        own = int(self._ending.noted or 0), bool(getattr(self._model, "stop_training", False))
        signals, stops, go_on = zip(*self.team.gather((*own, has_more)), strict=True)
        self._ending.heed(max(signals))
        self._model.stop_training = any(stops)
        if len(set(go_on)) > 1:
            raise ValueError(
                f"The data of worker {go_on.index(False)} has ended, and that of worker "
                f"{go_on.index(True)} has not. Give all equally many batches, or `steps_per_epoch`."
            )

    def joint_description(self, name: str, own: dict[str, Any]) -> dict[str, Any]:
        """Arrays must be the same in all workers, and datasets must not."""
        if not self.shares:
            return own
        every = self.team.gather(own)
        if all("batches" not in each for each in every):
            if any(each != own for each in every):
                raise ValueError(
                    f"The workers have different arrays as `{name}`. Give all the same, as each "
                    "takes its share of a batch. Or give each a dataset of its own batches."
                )
            return own
        if len(set(lengths := [each.get("batches") for each in every])) > 1:
            raise ValueError(f"All workers need equally many batches. Received: {lengths}")
        digests = dict(self.team.gather((processes.batch_share().part, own["digest"])))
        if len(digests) > 1 and len(set(digests.values())) == 1:
            raise ValueError(
                f"All workers' `{name}` begins with the same batch. Only arrays are shared out: "
                "give each worker a dataset of its own batches, such as `dataset.shard(...)`."
            )
        if any(self.team.gather(own["digest"] != digests[processes.batch_share().part])):
            raise ValueError(
                f"Workers at one place of the mesh's batch axis need the same `{name}`, as they "
                "hold one replica of the model between them."
            )
        return every[0] | {"digest": digest_of([np.array(list(digests.values()))])}

    def before_batch(self) -> None:
        if self._has_own_variables and self.shares and self.shares.is_whole:
            self._metrics_before = _values_of(self._model.metrics_variables)

    def after_batch(self, was_training: bool) -> None:
        """A batch that all have had whole counts once. Layers have the first worker's state."""
        before, self._metrics_before = self._metrics_before, None
        if before is not None and not self.team.is_first:
            _assign(self._model.metrics_variables, before)
        if self.shares:
            self.shares.is_whole = False
        if was_training and self._has_own_variables:
            if self._layer_state is None:
                small = (
                    v for v in keras_private.layer_state(self._model) if not memory.is_worth_it(v)
                )
                self._layer_state = list(small)
            processes.copy_from_chief(self._layer_state)

    def _own_variables(self) -> list[Variable]:
        return [*seed_variables(self._model), *recurrent_states(self._model)]

    def states(self, feed: Feed) -> dict[str, Any]:
        """For a run's state, which has the first worker's at its top level too."""
        if not self.shares:
            return {}
        own = {"randomness": randomness.get_state(), "first_batches": feed.first_batches}
        if self._has_own_variables:
            own["variables"] = _values_of(self._own_variables())
            own["metrics"] = _values_of(self._model.metrics_variables)
        return {"workers": self.team.gather(own)}

    def own_in(self, state: dict[str, Any]) -> dict[str, Any]:
        """A run's state as this worker has left it, if they were equally many then."""
        saved = state.get("workers", ())
        return state | saved[self.team.rank] if len(saved) == self.team.size else state

    def restore(self, state: dict[str, Any], has_metrics: bool) -> None:
        """After the checkpoint, which has the first worker's variables."""
        own, metrics = self.own_in(state), self._model.metrics_variables
        randomness.set_state(own["randomness"])
        if self._has_own_variables and "variables" in own:
            _assign(self._own_variables(), own["variables"])
        if not has_metrics:
            return
        parts = [each["metrics"] for each in state.get("workers", ()) if "metrics" in each]
        if self._has_own_variables and "metrics" in own:
            _assign(metrics, own["metrics"])
        elif self._has_own_variables and not self.team.is_first:
            _assign(metrics, list(map(np.zeros_like, _values_of(metrics))))
        elif parts:
            _assign(metrics, [sum(values) for values in zip(*parts, strict=True)])


def _values_of(variables: list[Variable]) -> list[Any]:
    return [np.array(variable.numpy()) for variable in variables]


def _assign(variables: list[Variable], values: list[Any]) -> None:
    for variable, value in zip(variables, values, strict=True):
        if tuple(variable.shape) == np.shape(value):  # a recurrent state has the batch's size
            variable.assign(value)
