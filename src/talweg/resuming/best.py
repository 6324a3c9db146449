"""Ending a run on its best checkpoint."""

from talweg._core.notices import Notices
from talweg.checkpoints import ModelSaver
from talweg.resuming.run import Run


def end_on_best(run: Run, saver: ModelSaver, monitor: str) -> None:
    if best := next(filter(run.phase.has_saved, saver.best()), None):
        saver.restore(run.model, best)
        run.say(f"The model ends on {best.path!r}, with {monitor}: {best.score:.4g}.")
    elif not run.is_passed_over:
        Notices().warn(
            f"No checkpoint has a finite {monitor!r} in the {run.phase}, so `restore_best` leaves "
            "the model with its last weights."
        )
