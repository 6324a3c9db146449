"""Setting a run up to go on from a checkpoint."""

from collections.abc import Callable
from typing import Any

from talweg._core.building import build_from_batch
from talweg._core.notices import Notices
from talweg.checkpoints.loading import Checkpoint
from talweg.resuming import callback_state, pipelines
from talweg.resuming.phases import progress_of, run_state_of
from talweg.resuming.run import Place, Run
from talweg.resuming.script import Script


def go_on_from(
    checkpoint: Checkpoint, run: Run, script: Script, close: Callable[[], Any]
) -> tuple[Any, int]:
    """As `starting.start`, for the run or the phase that has saved the checkpoint."""
    model, feed, progress = run.model, run.feed, progress_of(checkpoint)
    run.epoch, run.batches = progress["epochs"], progress["batches"]
    path, epoch, epochs = checkpoint.candidate.path, run.epoch, run.params["epochs"]
    script.compare_with(checkpoint)
    if (state := run_state_of(checkpoint)) is None:
        Notices().warn(
            f"{path!r} was not saved by `KeepCheckpoints.fit`, so the run goes on from the first "
            f"batch after epoch {epoch}, and its callbacks start afresh."
        )
    else:
        due = state.get("validation_due")  # release 0.2 saved none
        run.place = Place(state["batch"], due, state["logs"], state["has_stopped"])
        run.torch_seed = state["torch_seed"]
    is_over = epoch >= epochs or (run.place.has_stopped and not run.place.batch)
    if is_over:
        how = "has stopped early" if epoch < epochs else "has already finished"
        run.place = Place(logs=run.place.logs)
        run.say(
            f"The {run.phase} {how}, after epoch {epoch}. Loading {path!r}; nothing is trained."
        )
    else:
        where = f"after batch {run.place.batch} of" if run.place.batch else "at the start of"
        run.say(f"Resuming from {path!r}, {where} epoch {epoch + 1}.")
        if longer := script.edit_of("epochs"):
            run.say(f"{longer}.")
    has_batches_left = run.place.validation_due != "epoch"
    first = (epoch, run.place.batch) if has_batches_left else (epoch + 1, 0)
    if is_over or first[0] >= epochs:  # so there is no place to find
        first = 0, 0
    elif state is not None:
        if first[1]:
            _check_same_epoch(path, state, run, script)
        feed.first_batches = (
            {} if script.has_other_batches else run.workers.own_in(state)["first_batches"]
        )
    x = feed.start(*first)
    prepare_to_load(checkpoint, run)

    def restore() -> None:
        script.load(checkpoint, is_over)
        if first[1] and not checkpoint.has_metrics_of(model):
            Notices().warn("The metrics have changed, so this epoch's cover only its rest.")
        if state is not None:
            callback_state.set_states(run.others, state["callbacks"])
            run.workers.restore(state, bool(first[1]) and checkpoint.has_metrics_of(model))
        close()

    run.restore = restore
    return x, epochs if is_over else epoch


def prepare_to_load(checkpoint: Checkpoint, run: Run) -> None:
    """Once the feed has started."""
    model, metrics = run.model, checkpoint.contents.details.get("metrics", ())
    if not model.built or (run.place.batch and len(model.metrics_variables) < len(metrics)):
        build_from_batch(model, pipelines.preprocessed(model, run.feed.sample()))
    checkpoint.check_to_resume(model)
    callback_state.before_resuming(run.others)


def _check_same_epoch(path: str, state: dict[str, Any], run: Run, script: Script) -> None:
    edit = script.edit_of("batch_size", "data.batch_size", "steps_per_epoch", "data.samples")
    is_cut_otherwise = edit is not None and edit.name.endswith("batch_size")
    if is_cut_otherwise or state["steps"] != run.feed.steps:
        raise ValueError(
            f"{path!r} was saved after batch {state['batch']} of an epoch of {state['steps']}, and "
            f"now an epoch has {run.feed.steps}{f', as {edit}' if edit else ''}. Finish the epoch "
            "with the same data, `batch_size` and `steps_per_epoch`, and change them after it."
        )
