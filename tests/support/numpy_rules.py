"""Each algorithm in plain NumPy, written from its published formula.

A rule takes the hyper-parameters `h`, a dict `s` of slots that it updates, and the step `t`,
and returns what to subtract from the weight.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from support.arguments import defaults


def _squared(g, rowwise):
    return np.mean(g**2, 1, keepdims=True) if rowwise and g.ndim == 2 else g**2


def _moments(s, g, beta_1, beta_2, rowwise=False):
    s["m"] = beta_1 * s["m"] + (1 - beta_1) * g
    s["v"] = beta_2 * s["v"] + (1 - beta_2) * _squared(g, rowwise)
    return s["m"], s["v"]


def sgd(h, s, w, g, lr, t):
    s["u"] = h.momentum * s["u"] + lr * g
    return h.momentum * s["u"] + lr * g if h.nesterov else s["u"]


def adam(h, s, w, g, lr, t):
    m, v = _moments(s, g, h.beta_1, h.beta_2, h.rowwise)
    if h.amsgrad:
        v = s["peak"] = np.maximum(s["peak"], v)
    return lr * np.sqrt(1 - h.beta_2**t) / (1 - h.beta_1**t) * m / (np.sqrt(v) + h.epsilon)


def adagrad(h, s, w, g, lr, t):
    s["a"] = s["a"] + _squared(g, h.rowwise)
    return lr * g / np.sqrt(h.initial_accumulator_value + s["a"] + h.epsilon)


def ftrl(h, s, w, g, lr, t):
    """Algorithm 1 of McMahan et al., with Keras's doubled L2 strengths."""
    before = (h.initial_accumulator_value + s["n"]) ** -h.learning_rate_power
    s["n"] = s["n"] + g**2
    after = (h.initial_accumulator_value + s["n"]) ** -h.learning_rate_power
    s["z"] = s["z"] + g + (2 * h.l2_shrinkage_regularization_strength - (after - before) / lr) * w
    excess = np.sign(s["z"]) * np.maximum(np.abs(s["z"]) - h.l1_regularization_strength, 0)
    return w + excess / ((h.beta + after) / lr + 2 * h.l2_regularization_strength)


def lion(h, s, w, g, lr, t):
    direction = np.sign(h.beta_1 * s["m"] + (1 - h.beta_1) * g)
    s["m"] = h.beta_2 * s["m"] + (1 - h.beta_2) * g
    return lr * direction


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


def rectified(h, s, w, g, lr, t, belief=False):
    if h.total_steps:
        turn = h.total_steps * h.warmup_proportion
        lr = np.interp(t, [0, turn, h.total_steps], [0, lr, h.min_lr])
    s["m"] = h.beta_1 * s["m"] + (1 - h.beta_1) * g
    v = s["v"] = (
        h.beta_2 * s["v"] + (1 - h.beta_2) * (g - belief * s["m"]) ** 2 + belief * h.epsilon
    )
    if h.amsgrad:
        v = s["peak"] = np.maximum(s["peak"], v)
    u, spread = s["m"] / (1 - h.beta_1**t), np.sqrt(v / (1 - h.beta_2**t)) + h.epsilon
    top = 2 / (1 - h.beta_2) - 1
    n = top - 2 * t * h.beta_2**t / (1 - h.beta_2**t)
    if belief and not h.rectify:
        u = u / spread
    elif n >= h.sma_threshold:
        u = u / spread * np.sqrt((n - 4) * (n - 2) * top / ((top - 4) * (top - 2) * n))
    return lr * (u + h.weight_decay * w)


def adabelief(h, s, w, g, lr, t):
    return rectified(h, s, w, g, lr, t, belief=True)


def _proximal(h, w, direction, r):
    moved = w - r * direction
    shrunk = moved - np.clip(moved, *np.multiply.outer([-1, 1], r * h.l1_regularization_strength))
    return w - shrunk / (1 + r * h.l2_regularization_strength)


def proximal_adagrad(h, s, w, g, lr, t):
    s["a"] = s["a"] + g**2
    return _proximal(h, w, g, lr / np.sqrt(h.initial_accumulator_value + s["a"]))


def yogi(h, s, w, g, lr, t):
    s["m"] = h.beta1 * s["m"] + (1 - h.beta1) * g
    s["v"] = s["v"] - (1 - h.beta2) * np.sign(s["v"] + h.initial_accumulator_value - g**2) * g**2
    rate = lr * np.sqrt(1 - h.beta2**t) / (1 - h.beta1**t)
    spread = np.sqrt(s["v"] + h.initial_accumulator_value) + h.epsilon
    return _proximal(h, w, s["m"], rate / spread)


def novograd(h, s, w, g, lr, t):
    s["v"] = np.sum(g**2) if t == 1 else h.beta_2 * s["v"] + (1 - h.beta_2) * np.sum(g**2)
    s["peak"] = np.maximum(h.amsgrad * s["peak"], s["v"])
    push = g / (np.sqrt(s["peak"]) + h.epsilon) + (h.weight_decay or 0) * w
    s["u"] = h.beta_1 * s["u"] + lr * push * (1 - h.beta_1 if h.grad_averaging and t > 1 else 1)
    return s["u"]


def cocob(h, s, w, g, lr, t):
    top = s["L"] = np.maximum(np.maximum(s["L"], 1e-8), abs(g))
    s.update(G=s["G"] + abs(g), theta=s["theta"] - g, R=np.maximum(s["R"] - g * s["bet"], 0))
    earlier = s["bet"]
    s["bet"] = s["theta"] / (top * np.maximum(s["G"] + top, h.alpha * top)) * (top + s["R"])
    return lr * (earlier - s["bet"])


def conditional_gradient(h, s, w, g, lr, t):
    left, values, right = np.linalg.svd(np.atleast_2d(g))
    top = np.outer(left[:, 0], right[0]).reshape(g.shape) * (values[0] > 0)
    vertex = top if h.ord == "nuclear" else g / (np.linalg.norm(g) + h.epsilon)
    return (1 - lr) * (w + h.lambda_ * vertex)


def ademamix(h, s, w, g, lr, t):
    m, v = _corrected_moments(h, s, g, t)
    share, (first, last) = min(t / max(h.warmup_steps, 1), 1), np.log([h.beta_1, h.beta_3])
    beta = np.exp(first * last / ((1 - share) * last + share * first))
    s["slow"] = beta * s["slow"] + (1 - beta) * g
    return lr * (m + share * h.alpha * s["slow"]) / (np.sqrt(v) + h.epsilon)


def adan(h, s, w, g, lr, t):
    d, s["g"] = (g - s["g"]) * (t > 1), g
    terms = {"m": (h.beta_1, g), "e": (h.beta_2, d), "n": (h.beta_3, (g + h.beta_2 * d) ** 2)}
    s.update({name: beta * s[name] + (1 - beta) * x for name, (beta, x) in terms.items()})
    m, e, n = (s[name] / (1 - beta**t) for name, (beta, _) in terms.items())
    moved = w - lr * (m + h.beta_2 * e) / (np.sqrt(n) + h.epsilon)
    return w - moved / (1 + lr * (h.weight_decay or 0))


def muon_without_kernels(h, s, w, g, lr, t):
    betas = {"beta_1": h.adam_beta_1, "beta_2": h.adam_beta_2}
    h_adam = SimpleNamespace(**betas, epsilon=h.epsilon, amsgrad=0, rowwise=0)
    return adam(h_adam, s, w, g, lr * h.adam_lr_ratio, t)


WITH_OWN_DECAY = [lamb, lars, rectified, adabelief, novograd, adan]
RULES = {
    "RectifiedAdam": rectified,
    "AdaBelief": adabelief,
    "ProximalAdagrad": proximal_adagrad,
    "Yogi": yogi,
    "NovoGrad": novograd,
    "COCOB": cocob,
    "ConditionalGradient": conditional_gradient,
    "AdEMAMix": ademamix,
    "Adan": adan,
    "Muon": muon_without_kernels,
    "LAMB": lamb,
    "LARS": lars,
    "SGD": sgd,
    **dict.fromkeys(["Adam", "AdamW", "AdamWeightDecay", "EpochAdam", "EpochAdamW"], adam),
    "Adagrad": adagrad,
    "Ftrl": ftrl,
    "Lion": lion,
    "RMSprop": rmsprop,
    "AMSGrad": amsgrad,
    "Nadam": nadam,
    "PowerSign": power_sign,
    "AddSign": add_sign,
    "MAMGD": mamgd,
}


OPTIONS = ["lazy", "cautious", "rowwise", "weight_decay", "loss_scale_factor"]
OPTIONS += ["clipvalue", "clipnorm", "global_clipnorm"]


class MaskedDenseModel:
    """Takes a dense step everywhere, then restores the untouched rows of the first weight.

    It is given a class's name and arguments, and never sees the optimizer under test.
    """

    def __init__(self, name, arguments, weights):
        given = dict.fromkeys(OPTIONS) | defaults(name) | arguments
        given["weight_decay"] = given["weight_decay"] or given.get("weight_decay_rate", 0)
        self.h, self.rule = SimpleNamespace(**given), RULES[name]
        self.rate = given.get("learning_rate", 1.0)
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
            change = self.rule(h, slots, decayed, g, self.rate, self.t)
            if h.cautious:
                agrees = change * g > 0
                change = change * agrees * np.broadcast_to(mask, g.shape).sum() / (agrees.sum() + 1)
            self.weights[i] = np.where(mask, decayed - change, old)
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
