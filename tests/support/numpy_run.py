"""A whole run in plain NumPy: momentum SGD on `small_model`, under wrappers.

Everything is dense and done at once, and each wrapper is a few lines. Weights are in the
model's order: table, kernel, bias.
"""

import numpy as np


def gradients_of(weights, ids, labels):
    table, kernel, bias = weights
    features = table[ids].reshape(len(ids), -1)
    errors = 2 * (features @ kernel + bias - labels) / len(ids)
    rows = np.zeros_like(table)
    np.add.at(rows, ids, (errors @ kernel.T).reshape(*ids.shape, -1))
    return [rows, features.T @ errors, errors.sum(0)]


class Lookahead:
    def __init__(self, weights, sync_period):
        self.copies, self.sync_period = [w.copy() for w in weights], sync_period

    def after_update(self, weights, places, count):
        if count % self.sync_period == 0:
            for place in places:
                weights[place] = self.copies[place] = (self.copies[place] + weights[place]) / 2


class MovingAverage:
    def __init__(self, weights, average_decay):
        self.copies, self.average_decay = [w.copy() for w in weights], average_decay

    def share(self, count):
        return 1 - self.average_decay

    def after_update(self, weights, places, count):
        for place in places:
            old = self.copies[place]
            self.copies[place] = old + (weights[place] - old) * self.share(count)


class SWA(MovingAverage):
    def __init__(self, weights):
        self.copies = [w.copy() for w in weights]

    def share(self, count):
        """A snapshot after the updates 1, 3, 5, ..."""
        return 2 / (count + 1) if count % 2 else 0


class Run:
    """`weights` are those that the user sees. `wrappers` are listed from the inside out."""

    def __init__(self, weights, wrappers, batches_an_update, **settings):
        self.weights, self.wrappers, self.batches_an_update = weights, wrappers, batches_an_update
        self.average = next((w for w in wrappers if isinstance(w, MovingAverage)), None)
        self.lookahead = next((w for w in wrappers if isinstance(w, Lookahead)), None)
        self.settings, self.frozen = settings, set()
        self.velocities = [np.zeros_like(w) for w in weights]
        self.sums = [np.zeros_like(w) for w in weights]
        self.batches, self.is_swapped = 0, False

    @property
    def updates(self):
        return self.batches // self.batches_an_update

    def averages(self):
        return self.weights if self.is_swapped else self.average.copies

    def swap(self, but_for=()):
        for place in set(range(3)) - set(but_for):
            copies = self.average.copies
            self.weights[place], copies[place] = copies[place], self.weights[place]
        self.is_swapped = not self.is_swapped

    def set_weights(self, values):
        for place, value in enumerate(values):
            is_new = self.is_swapped | (value != self.weights[place])
            if self.lookahead:
                slow = self.lookahead.copies
                slow[place] = np.where(is_new, value, slow[place])
            if self.average and (self.is_swapped or not self.updates):
                self.average.copies[place] = value
            self.weights[place] = value

    def train(self, ids, labels):
        gradients = gradients_of(self.weights, ids, labels)
        if self.is_swapped:
            self.swap(but_for=self.frozen)
        for place in range(3):
            self.sums[place] = (self.sums[place] + gradients[place]) * (place not in self.frozen)
        for place in self.frozen:
            for wrapper in self.wrappers:
                wrapper.copies[place] = self.weights[place]
        self.batches += 1
        if self.batches % self.batches_an_update == 0:
            self._update([place for place in range(3) if place not in self.frozen])

    def _update(self, places):
        means = [total / self.batches_an_update for total in self.sums]
        self.sums = [np.zeros_like(total) for total in self.sums]
        if limit := self.settings["global_clipnorm"]:
            norm = np.sqrt(sum((mean**2).sum() for mean in means))
            means = [mean * limit / max(norm, limit) for mean in means]
        rate, decay, momentum = map(
            self.settings.get, ("learning_rate", "weight_decay", "momentum")
        )
        for place in places:
            weight, mean, old = self.weights[place], means[place], self.velocities[place]
            moves = mean.any(1, keepdims=True) if place == 0 else True
            velocity = momentum * old - rate * mean
            self.weights[place] = np.where(moves, weight * (1 - rate * decay) + velocity, weight)
            self.velocities[place] = np.where(moves, velocity, old)
        for wrapper in self.wrappers:
            wrapper.after_update(self.weights, places, self.updates)
