"""Deciding what a call of `KeepCheckpoints.fit` does with what is in the folder."""

from collections.abc import Callable
from typing import Any

from talweg._core.notices import Notices
from talweg.checkpoints import ModelSaver
from talweg.checkpoints.loading import Checkpoint
from talweg.resuming import callback_state, randomness
from talweg.resuming.going_on import go_on_from, prepare_to_load
from talweg.resuming.phases import Phase, is_unfinished, progress_of, run_state_of
from talweg.resuming.run import Run
from talweg.resuming.script import Script
from talweg.store.index import ROLES


def start(
    run: Run,
    script: Script,
    saver: ModelSaver,
    checkpoint: Checkpoint | None,
    close: Callable[[], Any],
) -> tuple[Any, int]:
    """Returns the `x` and the `initial_epoch` for Keras's `fit`, which will load the checkpoint.

    Args:
        run: Its `phase` and `epoch` are those that were asked for, and become the true ones.
        close: It is called once the checkpoint is loaded.
    """
    if (name := run.phase.name) is not None:
        callback_state.forget_best(run.others)
    if checkpoint is None:
        if name is not None:  # a kill may have left the first best, which is ranked again
            run.phase = Phase(name, _highest_step(saver))
        return run.feed.start(run.epoch, 0), run.epoch
    run.phase = newest = Phase.of(checkpoint)
    if name is None:
        newest.refuse_training_without_name(saver.dir)
    if name is None or name == newest.name:
        return go_on_from(checkpoint, run, script, close)
    script.compare_with(checkpoint, is_of_another_phase=True)
    if name in newest.earlier:
        return _pass_over(name, checkpoint, run, script, close)
    run.phase = newest.followed_by(name, checkpoint, _highest_step(saver, checkpoint))
    if is_unfinished(checkpoint):
        Notices().warn(
            f"The {newest} in {saver.dir!r} is unfinished, after "
            f"{progress_of(checkpoint)['batches']} batches. The {run.phase} goes on from there, "
            "and once that has saved, the rest can no longer be made up."
        )
    return _begin_phase(checkpoint, run, script, close)


def _highest_step(saver: ModelSaver, checkpoint: Checkpoint | None = None) -> int:
    """A best checkpoint may be ahead of the one that is resumed."""
    steps = [candidate.step for role in ROLES for candidate in getattr(saver, role)()]
    return max([*steps, checkpoint.candidate.step if checkpoint else 0])


def _begin_phase(
    checkpoint: Checkpoint, run: Run, script: Script, close: Callable[[], Any]
) -> tuple[Any, int]:
    run.say(f"The {run.phase} begins, from {checkpoint.candidate.path!r}.")
    x, state = run.feed.start(run.epoch, 0), run_state_of(checkpoint)
    prepare_to_load(checkpoint, run)

    def restore() -> None:
        script.load(checkpoint)
        if state is not None:
            callback_state.swap_live_weights_in(run.others, state["callbacks"])
            run.workers.restore(state, has_metrics=False)
            run.torch_seed = state["torch_seed"]
        # Or each phase would draw what the last has drawn.
        run.torch_seed = run.phase.seed_from(run.torch_seed)
        randomness.branch_off(run.phase.name)
        close()

    run.restore = restore
    return x, run.epoch


def _pass_over(
    name: str, checkpoint: Checkpoint, run: Run, script: Script, close: Callable[[], Any]
) -> tuple[Any, int]:
    """The model is loaded all the same, as the script may go on to use it."""
    run.is_passed_over = True
    outcome = f"Loading {checkpoint.candidate.path!r}, of the {run.phase}; nothing is trained."
    if run.phase.earlier[name]:
        run.say(f"The phase {name!r} has already finished. {outcome}")
    else:
        Notices().warn(
            f"The phase {name!r} was left unfinished when a later one began, and cannot go on. "
            f"{outcome} To train on its data, give the phase a new name."
        )
    x = run.feed.start(0, 0)
    prepare_to_load(checkpoint, run)

    def restore() -> None:
        script.load_quietly(checkpoint)
        close()

    run.restore = restore
    return x, run.params["epochs"]
