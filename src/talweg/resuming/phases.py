"""The phases of a run: each goes on from the last, and counts and ranks by itself."""

from dataclasses import dataclass, field
from typing import Any

from talweg._core import checks
from talweg.checkpoints import plain_state
from talweg.checkpoints.loading import Checkpoint
from talweg.resuming import randomness
from talweg.store.ranking import Candidate


def progress_of(checkpoint: Checkpoint) -> dict[str, Any]:
    progress: dict[str, Any] | None = checkpoint.contents.manifest["progress"]
    if progress is None:
        raise ValueError(
            f"The checkpoint {checkpoint.candidate.path!r} was not saved by KeepCheckpoints, so "
            "its epoch is unknown. Use `saver.resume(model)`, which returns its step."
        )
    return progress


def run_state_of(checkpoint: Checkpoint) -> Any:
    """What `Run.state` gave; None if `KeepCheckpoints.fit` did not save the checkpoint."""
    return plain_state.unpacked(checkpoint.contents.details.get("run"), checkpoint.contents.arrays)


def is_unfinished(checkpoint: Checkpoint) -> bool:
    """False also if it has no record of the epochs that were planned."""
    progress, state = progress_of(checkpoint), run_state_of(checkpoint)
    planned = progress.get("settings", {}).get("given", {}).get("epochs", 0)
    has_stopped_early = state and state["has_stopped"] and not state["batch"]
    return progress["epochs"] < planned and not has_stopped_early


@dataclass(frozen=True)
class Phase:
    """A run without phases is one without a name.

    Attributes:
        steps_before: What is added to its count, so that the folder's steps never start anew.
        epochs_before: Those that the earlier phases have finished.
        earlier: By name, whether each of those was finished when the next began.
    """

    name: str | None = None
    steps_before: int = 0
    epochs_before: int = 0
    earlier: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def named(cls, name: Any) -> "Phase":
        is_text = isinstance(name, str) and name.isprintable() and name.strip() == name != ""
        if not (is_text or name is None):
            expected = "a string such as '2026-01-07', printable and without spaces around it"
            checks.reject("phase", name, expected)
        return cls(name and str(name))

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Phase":
        earlier = (run_state_of(checkpoint) or {}).get("earlier_phases", {})
        return cls(**progress_of(checkpoint).get("phase", {}), earlier=earlier)

    def __str__(self) -> str:
        return "run" if self.name is None else f"phase {self.name!r}"

    def for_manifest(self) -> dict[str, Any]:
        """`earlier` goes into the run's state, as it may outgrow a manifest's 64 KB."""
        own = {key: value for key, value in vars(self).items() if key != "earlier"}
        return {} if self.name is None else {"phase": own}

    def followed_by(self, name: str, last: Checkpoint, highest_step: int) -> "Phase":
        own = {} if self.name is None else {self.name: not is_unfinished(last)}
        epochs = self.epochs_before + progress_of(last)["epochs"]
        return Phase(name, highest_step, epochs, self.earlier | own)

    def seed_from(self, seed: int) -> int:
        return seed if self.name is None else randomness.seed_for(seed, self.name)

    def has_saved(self, candidate: Candidate) -> bool:
        """For one that is ranked, and so comes after a batch at least."""
        return self.name is None or candidate.step > self.steps_before

    def refuse_training_without_name(self, folder: str) -> None:
        if self.name is not None:
            raise ValueError(
                f"The run in {folder!r} is trained in phases, of which the newest is "
                f"{self.name!r}. Pass `KeepCheckpoints.fit` that `phase` to go on with it, or a "
                "new one. Received: phase=None"
            )
