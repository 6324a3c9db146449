"""The settings that a script gives a run, and what becomes of those that it has edited since."""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from talweg._core.notices import Notices
from talweg.checkpoints.loading import Checkpoint
from talweg.resuming import settings
from talweg.resuming.feed import DATA_DIFFERS
from talweg.resuming.settings import Values

_OF_ORDER = {"seed", "shuffle", "batch_size", "steps_per_epoch", "validation_split"}
_START_ANEW = "Change it back, or load the weights with `restore` into a run in another folder."

# By optimizer: the folder, the settings as given, and as the run left them. A second `fit` in one
# process must not take what callbacks made of a setting for an edit.
_LEFT: "weakref.WeakKeyDictionary[Any, tuple[str, Values, Values]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Edit:
    name: str
    old: Any
    new: Any

    def __str__(self) -> str:
        return f"`{self.name}` was {self.old!r} and is now {self.new!r}"


def _listed(edits: Iterable[Edit]) -> str:
    return "; ".join(map(str, edits))


class Script:
    """
    Args:
        others: The settings that are not the model's, such as the arguments of `fit`. Each phase
            has its own.

    Attributes:
        edits: Those since the checkpoint that it was compared with.
    """

    def __init__(self, model: Any, folder: str, others: Values) -> None:
        self.model, self._folder = model, folder
        self._of_optimizers = self._now()
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and optimizer in _LEFT and _LEFT[optimizer][0] == folder:
            _, given, left = _LEFT[optimizer]
            unchanged = (name for name, x in self._of_optimizers.items() if left.get(name, ()) == x)
            self._of_optimizers |= {name: given[name] for name in unchanged if name in given}
        self._given = self._of_optimizers | settings.of_model(model) | others
        self._of_one_phase = set(others)
        self._changed_by_run: Values = {}
        self.edits: list[Edit] = []

    def _now(self) -> Values:
        return {name: each.value for name, each in settings.of_optimizers(self.model).items()}

    def record(self) -> dict[str, Values]:
        """For a checkpoint."""
        now, given = self._now(), self._of_optimizers
        if (optimizer := getattr(self.model, "optimizer", None)) is not None:
            _LEFT[optimizer] = self._folder, given, now
        changed = {name: value for name, value in now.items() if given.get(name, value) != value}
        return {"given": self._given, "changed": changed}

    def compare_with(self, checkpoint: Checkpoint, is_of_another_phase: bool = False) -> None:
        """Find the edits. A checkpoint of release 0.2 or before has no record, and so has none."""
        record = checkpoint.contents.manifest["progress"].get("settings", {})
        stored, self._changed_by_run = record.get("given", {}), record.get("changed", {})
        if is_of_another_phase:
            stored = {name: x for name, x in stored.items() if name not in self._of_one_phase}
        pairs = (Edit(name, stored[name], x) for name, x in self._given.items() if name in stored)
        edits = [edit for edit in pairs if edit.old != edit.new]
        # A digest says nothing new beside an edit that explains it.
        names = {edit.name for edit in edits}
        is_explained = names & {"data.samples", "data.batches", "data.batch_size", *_OF_ORDER}
        self.edits = [e for e in edits if not (is_explained and e.name == "data.digest")]

    def edit_of(self, *names: str) -> Edit | None:
        return next((edit for edit in self.edits if edit.name in names), None)

    @property
    def has_other_batches(self) -> bool:
        return any(edit.name in _OF_ORDER or edit.name.startswith("data.") for edit in self.edits)

    def load(self, checkpoint: Checkpoint, is_over: bool = False) -> None:
        """Load the checkpoint that it was compared with, and let the edits take effect."""
        if not is_over:
            self._refuse_what_cannot_take_effect(checkpoint)
        self.load_quietly(checkpoint)
        if not is_over:
            self._name_edits()
        elif self.edits:
            Notices().warn(
                f"The run in {self._folder!r} has finished, so nothing is trained with what the "
                f"script now gives differently: {_listed(self.edits)}. Use another folder for a "
                "new run, or a new `phase` to train on."
            )

    def load_quietly(self, checkpoint: Checkpoint) -> None:
        self._load_as_it_was(checkpoint)
        now = settings.of_optimizers(self.model)
        for edit in self.edits:
            if edit.name in now and (change := now[edit.name].change):
                change(edit.new)
        self.record()

    def _name_edits(self) -> None:
        if self.edit_of("data.digest"):
            Notices().warn(DATA_DIFFERS)
        unnamed = ("epochs", "data.digest", "monitor")  # which have their own messages
        if named := [edit for edit in self.edits if edit.name not in unnamed]:
            Notices().warn(
                f"The run in {self._folder!r} goes on with the script's new settings: "
                f"{_listed(named)}."
            )

    def refuse_another_monitor(self) -> None:
        """Only once the run trains: a script may resume just to use the model."""
        if (edit := self.edit_of("monitor")) and None not in (edit.old, edit.new):
            raise ValueError(
                f"The run in {self._folder!r} cannot go on: {edit}, and its best checkpoints are "
                f"ranked by the old one. {_START_ANEW}"
            )

    def _refuse_what_cannot_take_effect(self, checkpoint: Checkpoint) -> None:
        for edit in self.edits:
            owner, _, name = edit.name.rpartition(".")
            is_of_optimizer = edit.name in self._of_optimizers and owner not in self._of_optimizers
            if is_of_optimizer and name == "gradient_accumulation_steps":
                reason = "the count of updates follows from it"
            elif is_of_optimizer and name.startswith("initial_"):
                reason = "it is used only at the start"
            else:
                continue
            raise ValueError(
                f"The run cannot go on from {checkpoint.candidate.path!r}: {edit}, and {reason}. "
                f"{_START_ANEW}"
            )

    def _load_as_it_was(self, checkpoint: Checkpoint) -> None:
        """The optimizers get the settings that they had then, as rows may owe steps under those."""
        edits = [edit for edit in self.edits if edit.name in self._of_optimizers]
        # From or to 0 or None, a setting may decide which state there is.
        of_size = [e for e in edits if all(type(x) is float and x for x in (e.old, e.new))]
        others = {edit.name for edit in edits if edit not in of_size}
        then = {edit.name: edit.old for edit in of_size} | self._changed_by_run
        for name, setting in settings.of_optimizers(self.model).items():
            if setting.change and not setting.is_state and name in then.keys() - others:
                setting.change(then[name])
        try:
            checkpoint.load(self.model)
        except ValueError as error:
            if not (suspects := [edit for edit in edits if edit.name in others]):
                raise
            raise ValueError(
                f"The run cannot go on from {checkpoint.candidate.path!r}: {_listed(suspects)}, "
                f"and so the optimizer may keep other state. {_START_ANEW}\n{error}"
            ) from error
