"""Putting a checkpoint's contents back in a model, strictly."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np

from talweg._core.building import build_optimizer
from talweg._core.keras_hooks import keras_private
from talweg._core.keras_hooks.held_optimizers import optimizer_of, optimizers_of
from talweg._core.keras_hooks.watching import own_writes, report_load
from talweg._core.notices import Notices
from talweg.checkpoints import lora, manifest, optimizers, restarts, spans, walk
from talweg.checkpoints.capturing import ready, recurrent_states
from talweg.checkpoints.moving import assign
from talweg.checkpoints.pairing import Pairing
from talweg.engine.facade.settings import RATE_IS_LOADED
from talweg.store.files import CheckpointError
from talweg.store.formats.contents import Contents
from talweg.store.ranking import Candidate

_CURE_OF_OTHER_IDS = "Or use `warm_start`, which moves rows to where their tokens are now"


@contextmanager
def writing_from(path: str) -> Iterator[None]:
    """To keep the old values for a failure would take the memory of a second model."""
    spoilt = (
        f"Loading {path!r} has stopped half-way, so the model is spoilt. "
        "Load a checkpoint into it, or build it anew."
    )
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"{spoilt} The cause: {error}") from error
    except BaseException as error:
        error.add_note(spoilt)
        raise


@dataclass(frozen=True)
class Checkpoint:
    """One whose files are open."""

    candidate: Candidate
    contents: Contents

    @property
    def has_optimizer(self) -> bool:
        is_compiled = self.contents.manifest["optimizer"] is not None
        return is_compiled or bool(self.contents.details.get("optimizers"))

    def _refuse(self, difference: str | None) -> None:
        if difference:
            path = self.candidate.path
            raise ValueError(f"The checkpoint {path!r} does not fit the model: {difference}.")

    def check_weights(self, model: Any) -> Pairing:
        ready(model, with_optimizer=False)
        lookups = Pairing(model, self.contents, by_place=True)
        self._refuse(lookups.difference(_CURE_OF_OTHER_IDS))
        shapes = self.contents.manifest["weights"]
        self._refuse(manifest.shape_difference("model", shapes, model.weights))
        return lookups

    def check_to_resume(self, model: Any) -> None:
        self.check_weights(model)
        saved, compiled = self.contents.manifest["optimizer"], optimizer_of(model)
        if compiled is not None and saved is None:
            self._refuse("it has no optimizer state; `restore` loads weights alone")
        if saved is not None and compiled is None:
            self._refuse("it has optimizer state, and the model is not compiled")

    def load(self, model: Any, with_optimizer: bool = True) -> None:
        """Load weights and seeds, and the optimizers if both have some. All is checked first."""
        lookups = self.check_weights(model)
        self._refuse(manifest.seed_difference(self.contents.manifest, model))
        held = list(optimizers_of(model).values())
        is_uncompiled = optimizer_of(model) is None and self.contents.manifest["optimizer"]
        with_optimizer = with_optimizer and self.has_optimizer and bool(held) and not is_uncompiled
        if with_optimizer:
            self._prepare_optimizers(model)
        lookups.complete(self.candidate.path)
        with writing_from(self.candidate.path):
            self._write(model, held, with_optimizer)

    def _write(self, model: Any, held: list[Any], with_optimizer: bool) -> None:
        # The optimizers' copies of the weights must follow them only if they are not loaded too.
        with own_writes() if with_optimizer else nullcontext(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", RATE_IS_LOADED)  # that is what a resume is for
            if self.contents.details:
                walk.replay(self.contents, model, held, are_hidden=not with_optimizer)
                self._load_the_rest(model)
            elif self._load_merged(model, held, are_hidden=not with_optimizer):
                Notices().warn(
                    f"{self.candidate.path!r} has its LoRA factors multiplied into the weights, so "
                    "training goes on from those weights with new factors."
                )
        if with_optimizer:
            report_load(model.weights)
            restarts.restore(model, self.contents.details.get("restarts", {}))
            spans.restore(model, self.contents.details.get("spans", []))
        seeds = zip(manifest.seed_variables(model), self.contents.manifest["seeds"], strict=True)
        for variable, seed in seeds:
            variable.assign(np.array(seed).astype(variable.dtype))  # the back ends' dtypes differ

    def _prepare_optimizers(self, model: Any) -> None:
        if self.contents.details:
            self._refuse(optimizers.prepare(self.contents.details, model))
        else:
            build_optimizer(model)
            self._refuse(manifest.optimizer_difference(self.contents.manifest, model))

    def _load_the_rest(self, model: Any) -> None:
        """What Keras has merged or left out."""
        details, arrays = self.contents.details, self.contents.arrays
        weights = zip(model.weights, details["weights"], details["loaded_by_keras"], strict=True)
        for weight, key, is_loaded in weights:
            if not is_loaded:
                assign(weight, self.contents.lazily(key), None)
        for state, key in zip(recurrent_states(model), details.get("states", ()), strict=False):
            if arrays[key].shape == tuple(state.shape):  # else the batches have another size
                state.assign(arrays[key])
        if self.has_metrics_of(model):
            for variable, key in zip(model.metrics_variables, details["metrics"], strict=True):
                variable.assign(arrays[key])

    def has_metrics_of(self, model: Any) -> bool:
        """If not, nothing is lost between two epochs."""
        shapes = [list(self.contents.arrays[key].shape) for key in self.contents.details["metrics"]]
        return not manifest.shape_difference("metrics", shapes, model.metrics_variables)

    def load_for_averaging(self, model: Any) -> None:
        """A mean of products is not the product of means, so LoRA's factors stay multiplied in."""
        self.check_weights(model).complete(self.candidate.path)
        self._load_merged(model, list(optimizers_of(model).values()), are_hidden=True)

    def _load_merged(self, model: Any, held: list[Any], are_hidden: bool) -> bool:
        """Keras sets both of LoRA's factors to 0, where neither would ever get a gradient."""
        firsts = [f for layer in keras_private.all_layers(model) for f in lora.factors(layer)[:1]]
        values = [factor.numpy().copy() for factor in firsts]
        walk.replay(self.contents, model, held, are_hidden)
        for factor, value in zip(firsts, values, strict=True):
            factor.assign(value)
        return bool(firsts)
