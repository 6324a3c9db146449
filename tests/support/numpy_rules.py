"""Each algorithm in plain NumPy, written from its published formula.

A rule takes the hyper-parameters `h`, a dict `s` of slots that it updates, and the step `t`,
and returns what to subtract from the weight.
"""

from collections import defaultdict

import numpy as np


def _moments(s, g, beta_1, beta_2):
    s["m"] = beta_1 * s["m"] + (1 - beta_1) * g
    s["v"] = beta_2 * s["v"] + (1 - beta_2) * g**2
    return s["m"], s["v"]


def sgd(h, s, w, g, lr, t):
    s["u"] = h.momentum * s["u"] + lr * g
    return h.momentum * s["u"] + lr * g if h.nesterov else s["u"]


def adam(h, s, w, g, lr, t):
    m, v = _moments(s, g, h.beta_1, h.beta_2)
    if h.amsgrad:
        v = s["peak"] = np.maximum(s["peak"], v)
    return lr * np.sqrt(1 - h.beta_2**t) / (1 - h.beta_1**t) * m / (np.sqrt(v) + h.epsilon)


def adagrad(h, s, w, g, lr, t):
    s["a"] = s["a"] + g**2
    return lr * g / np.sqrt(h.initial_accumulator_value + s["a"] + h.epsilon)


def rmsprop(h, s, w, g, lr, t):
    m, v = _moments(s, g, h.rho, h.rho)
    s["u"] = h.momentum * s["u"] + lr * g / np.sqrt(v - h.centered * m**2 + h.epsilon)
    return s["u"]


def amsgrad(h, s, w, g, lr, t):
    m, v = _moments(s, g, h.beta_1, h.beta_2)
    s["peak"] = np.maximum(s["peak"], v)
    return lr * m / (np.sqrt(s["peak"]) + h.epsilon)


def nadam(h, s, w, g, lr, t):
    m, v = _moments(s, g, h.beta_1, h.beta_2)
    if h.schedule_decay is None:
        rate = lr * np.sqrt(1 - h.beta_2**t) / (1 - h.beta_1**t)
        return rate * (h.beta_1 * m + (1 - h.beta_1) * g) / (np.sqrt(v) + h.epsilon)
    mu = h.beta_1 * (1 - 0.5 * 0.96 ** (np.arange(1, t + 2) * h.schedule_decay))
    ahead = (1 - mu[-2]) * g / (1 - mu[:-1].prod()) + mu[-1] * m / (1 - mu.prod())
    return lr * ahead / (np.sqrt(v / (1 - h.beta_2**t)) + h.epsilon)


def _agreement(h, s, g, t):
    s["m"] = h.beta * s["m"] + (1 - h.beta) * g
    decay = 1 if h.sign_decay is None else float(h.sign_decay(t - 1))
    return decay * np.sign(g) * np.sign(s["m"])


def power_sign(h, s, w, g, lr, t):
    return lr * h.alpha ** _agreement(h, s, g, t) * g


def add_sign(h, s, w, g, lr, t):
    return lr * (h.alpha + _agreement(h, s, g, t)) * g


def mamgd(h, s, w, g, lr, t):
    b1, b2 = np.array([h.beta_1, h.beta_2]) * np.exp(-h.k * (t - 1))
    m, v = _moments(s, g, b1, b2)
    secant = h.curvature * s["seen"] * (g - s["g"]) / (w - s["w"] + h.epsilon)
    s.update(g=g, w=w, seen=np.ones_like(w))
    return lr * (1 - b2**t) / (1 - b1**t) * m / (np.sqrt(secant**2 + v) + h.epsilon)


def _corrected_moments(h, s, g, t):
    m, v = _moments(s, g, h.beta_1, h.beta_2)
    return m / (1 - h.beta_1**t), v / (1 - h.beta_2**t)


def _trust(w, u, coefficient=1.0):
    size, length = np.linalg.norm(w), np.linalg.norm(u)
    return coefficient * size / length if size and length else 1.0


def lamb(h, s, w, g, lr, t):
    m, v = _corrected_moments(h, s, g, t)
    u = m / (np.sqrt(v) + h.epsilon) + (h.weight_decay or 0) * w
    return lr * _trust(w, u) * u


def lars(h, s, w, g, lr, t):
    g = g + (h.weight_decay or 0) * w
    if h.classic_momentum:
        return sgd(h, s, w, g, lr * _trust(w, g, h.eeta), t)
    d = sgd(h, s, w, g, 1.0, t)
    return lr * _trust(w, d, h.eeta) * d


WITH_OWN_DECAY = [lamb, lars]
RULES = {
    "LAMB": lamb,
    "LARS": lars,
    "SGD": sgd,
    "Adam": adam,
    "Adagrad": adagrad,
    "RMSprop": rmsprop,
    "AMSGrad": amsgrad,
    "Nadam": nadam,
    "PowerSign": power_sign,
    "AddSign": add_sign,
    "MAMGD": mamgd,
}


class MaskedDenseModel:
    """Takes a dense step everywhere, then restores the untouched rows of the first weight."""

    def __init__(self, optimizer, weights):
        self.h = optimizer
        self.rule = next(RULES[c.__name__] for c in type(optimizer).__mro__ if c.__name__ in RULES)
        self.rate = float(optimizer.learning_rate.numpy())
        self.weights = [np.array(w, "float64") for w in weights]
        self.slots = [defaultdict(float) for _ in weights]
        self.t = 0

    def apply(self, gradients):
        self.t += 1
        h = self.h
        touched = np.any(gradients[0] != 0, axis=1, keepdims=True)
        for i, g in enumerate(self._clipped([g / (h.loss_scale_factor or 1) for g in gradients])):
            mask = touched if i == 0 and h.lazy else True
            old, slots = self.weights[i], self.slots[i].copy()
            decay = 0 if self.rule in WITH_OWN_DECAY else h.weight_decay or 0
            decayed = old * (1 - self.rate * decay)
            new = decayed - self.rule(h, slots, decayed, g, self.rate, self.t)
            self.weights[i] = np.where(mask, new, old)
            for name, value in slots.items():
                self.slots[i][name] = np.where(mask, value, self.slots[i][name])

    def _clipped(self, gradients):
        h = self.h
        if getattr(h, "gradient_clip_norm", 0):
            gradients = _clipped_together(gradients, h.gradient_clip_norm)
        if h.clipvalue:
            return [np.clip(g, -h.clipvalue, h.clipvalue) for g in gradients]
        if h.clipnorm:
            return [g / max(1, np.linalg.norm(g) / h.clipnorm) for g in gradients]
        return _clipped_together(gradients, h.global_clipnorm) if h.global_clipnorm else gradients


def _clipped_together(gradients, limit):
    norm = np.sqrt(sum((g**2).sum() for g in gradients))
    return [g / max(1, norm / limit) for g in gradients]
