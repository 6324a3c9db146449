"""Random runs over random stacks of wrappers, compared with plain NumPy after every action."""

import copy
import warnings

import keras
import numpy as np
import pytest

import talweg
from support import numpy_run
from support.arrays import assert_close, snapshot
from support.catalogue import in_full
from support.models import data, small_model
from talweg import optimizers
from talweg.wrappers.nesting import find

LAYERS = {"table": {0}, "head": {1, 2}}
ACTIONS = """fit fit fit fit_on_averages evaluate set_weights load_weights_alone save_weights
    load_weights swap freeze change_setting save_and_load"""


class Trial:
    """A model, and its twin in NumPy. Each action is done to both."""

    def __init__(self, seed, folder):
        self.random, self.folder, self.story = np.random.default_rng(seed), folder, []
        self.saved, self.forgotten = None, set()
        weights = snapshot(small_model("sgd").weights)
        settings = {"learning_rate": 0.125, "weight_decay": 0.25, "momentum": 0.5}
        spanning = {
            "global_clipnorm": self.pick(None, 0.5),
            "gradient_accumulation_steps": self.pick(1, 1, 2),
        }
        if self.pick(False, True):
            table = optimizers.SGD(**settings, lazy=True)
            optimizer = optimizers.Partition(
                {"table": table}, optimizers.SGD(**settings), **spanning
            )
        else:
            optimizer = optimizers.SGD(**settings, **spanning, lazy=True)
        optimizer, twins = self.wrapped(optimizer, weights)
        self.model = small_model(optimizer)
        batches = spanning.pop("gradient_accumulation_steps")
        self.run = numpy_run.Run(weights, twins, batches, **settings, **spanning)

    def pick(self, *choices):
        self.story.append(choices[self.random.integers(len(choices))])
        return self.story[-1]

    def wrapped(self, optimizer, weights):
        kinds, twins = ["Lookahead", self.pick("MovingAverage", "SWA"), "SkipNonFinite"], []
        kinds = [
            str(kind) for kind in self.random.permutation(kinds) if self.random.random() < 0.75
        ]
        self.story.append(kinds)
        for kind in kinds:
            if kind == "Lookahead":
                optimizer = optimizers.Lookahead(optimizer, 3)
                twins.append(numpy_run.Lookahead(weights, 3))
            elif kind == "MovingAverage":
                optimizer = optimizers.MovingAverage(optimizer, 0.75)
                twins.append(numpy_run.MovingAverage(weights, 0.75))
            elif kind == "SWA":
                optimizer = optimizers.SWA(optimizer, 0, 2)
                twins.append(numpy_run.SWA(weights))
            else:
                optimizer = optimizers.SkipNonFinite(optimizer)
        self.skips = "SkipNonFinite" in kinds
        if self.pick(False, True):
            optimizer, self.skips = optimizers.LossScaleOptimizer(optimizer), True
        return optimizer, twins

    @property
    def average(self):
        return find(self.model.optimizer, optimizers.AveragedOptimizerWrapper)

    def fit(self, callbacks=()):
        ids, labels = data(4 * self.pick(1, 2, 3), seed=int(self.random.integers(1000)))
        if self.skips and self.pick(False, True):
            labels[4:5] = np.nan
        self.model.fit(ids, labels, 4, shuffle=False, verbose=0, callbacks=list(callbacks))
        for start in range(0, len(ids), 4):
            if np.isfinite(labels[start]):
                self.run.train(ids[start : start + 4], labels[start : start + 4])

    def fit_on_averages(self):
        if self.average:
            if self.run.is_swapped:
                self.run.swap(but_for=self.run.frozen)
            self.fit([talweg.callbacks.UseAverages()])
            self.run.swap(but_for=self.forgotten)

    def evaluate(self):
        ids, labels = data(4)
        table, kernel, bias = self.run.weights
        expected = np.mean((table[ids].reshape(4, -1) @ kernel + bias - labels) ** 2)
        assert_close([self.model.evaluate(ids, labels, verbose=0)], [expected], rtol=1e-3)

    def new_weights(self):
        values = [
            self.random.uniform(-0.5, 0.5, w.shape).astype("float32") for w in self.run.weights
        ]
        self.run.set_weights(snapshot(values))
        return values

    def set_weights(self):
        self.model.set_weights(self.new_weights())

    def load_weights_alone(self):
        source = small_model("sgd")
        source.optimizer, source.compiled = None, False
        source.set_weights(self.new_weights())
        source.save_weights(self.folder / "alone.weights.h5")
        self.model.load_weights(self.folder / "alone.weights.h5")

    def save_weights(self):
        if self.run.batches:
            self.model.save_weights(self.folder / "whole.weights.h5")
            self.saved = copy.deepcopy(self.run)

    def load_weights(self):
        """Of the settings, a weights file holds only the rate."""
        if self.saved is None:
            return
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The loaded optimizer state sets the learning rate")
            self.model.load_weights(self.folder / "whole.weights.h5")
        now, self.run = self.run, copy.deepcopy(self.saved)
        self.run.settings = now.settings | {"learning_rate": self.run.settings["learning_rate"]}
        self.run.frozen = now.frozen
        for new, old in zip(self.run.wrappers, now.wrappers, strict=True):
            vars(new).update({name: x for name, x in vars(old).items() if name != "copies"})

    def swap(self):
        if self.average and self.run.batches:
            self.average.swap_weights()
            self.run.swap(but_for=self.forgotten)

    def freeze(self):
        """Or unfreeze. An optimizer knows only the weights that were trainable at its build."""
        if self.run.batches and not self.forgotten:
            frozen = self.pick(None, *LAYERS)
            for name in LAYERS:
                self.model.get_layer(name).trainable = name != frozen
            self.model.compile(self.model.optimizer, "mse")
            self.run.frozen = LAYERS.get(frozen, set())

    def change_setting(self):
        name = self.pick(
            "learning_rate", "weight_decay", "momentum", "sync_period", "average_decay"
        )
        value = self.pick(2, 4) if name == "sync_period" else self.pick(0.0625, 0.25)
        partition = find(self.model.optimizer, optimizers.Partition)
        if name in self.run.settings:
            owners = [*partition.parts, partition.default] if partition else None
            owners = owners or [find(self.model.optimizer, optimizers.SGD)]
            for owner in [self.model.optimizer] if name == "learning_rate" else owners:
                setattr(owner, name, value)
            self.run.settings[name] = value
        for twin in self.run.wrappers:
            if name in vars(twin):
                setattr(twin, name, value)
                kind = getattr(optimizers, type(twin).__name__)
                setattr(find(self.model.optimizer, kind), name, value)
        if name not in ("learning_rate", "weight_decay"):
            self.model.compile(self.model.optimizer, "mse")  # as TensorFlow asks

    def save_and_load(self):
        self.model.save(self.folder / "model.keras")
        with warnings.catch_warnings():
            if self.run.frozen == LAYERS["table"]:
                warnings.filterwarnings("ignore", ".*(found no table|'table' matches none)")
            self.model = keras.saving.load_model(self.folder / "model.keras")
        if self.run.frozen:
            self.forgotten, self.saved = self.run.frozen, None

    def check(self):
        assert_close(self.model.weights, self.run.weights, atol=2e-5, rtol=1e-4)
        if not self.run.batches:
            return
        assert int(self.model.optimizer.iterations) == self.run.updates
        if self.average:
            assert self.average.swapped == self.run.is_swapped

    def check_averages(self):
        if self.average and self.run.batches:
            known = [x for p, x in enumerate(self.run.averages()) if p not in self.forgotten]
            assert_close(self.average.averages(), known, atol=2e-5, rtol=1e-4)


def play(seed, folder, actions=16):
    trial = Trial(seed, folder)
    try:
        for _ in range(actions):
            getattr(trial, trial.pick(*ACTIONS.split()))()
            trial.check()
        trial.fit()
        trial.check()
        trial.check_averages()  # only now, as reading them brings lazy state up to date
    except Exception as error:
        error.add_note(f"Seed {seed} went: {trial.story}")
        raise


@pytest.mark.in_turn
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize(
    "seed",
    [
        0,
        *(in_full(seed, on=("tensorflow", "jax")) for seed in range(1, 8)),
        *(
            pytest.param(seed, marks=[pytest.mark.full, pytest.mark.backend("torch")])
            for seed in range(8, 64)
        ),
    ],
)
def test_training_goes_on_from_what_the_user_sees(seed, tmp_path):
    play(seed, tmp_path)
