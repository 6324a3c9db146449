"""Each rule's positional arguments, in order, as its source has them.

Beside each default stands another value. Within a class those all differ, so that two arguments
cannot change places unnoticed.
"""

import math

RATE = {"learning_rate": (None, 0.0625)}  # the tests always give it
BETAS = {"beta_1": (0.9, 0.75), "beta_2": (0.999, 0.875)}
AMSGRAD = {"amsgrad": (False, True)}
DECAY = {"weight_decay": (0.0, 0.25)}
DECAY_RATE = {"weight_decay_rate": (0.0, 0.25)}
PENALTIES = {"l1_regularization_strength": (0.0, 0.125), "l2_regularization_strength": (0.0, 0.5)}
RECTIFICATION = {
    "sma_threshold": (5.0, 4.5),
    "total_steps": (0, 8),
    "warmup_proportion": (0.1, 0.375),
    "min_lr": (0.0, 0.015625),
}


def _epsilon(default):
    return {"epsilon": (default, 0.03125)}


def _unset(*names):
    return dict.fromkeys(names, (None, None))


_ADAM = RATE | BETAS | _epsilon(1e-7) | AMSGRAD
_ADAMW = RATE | {"weight_decay": (0.004, 0.25)} | _ADAM
_SIGN = {"beta": (0.9, 0.75), "sign_decay": (None, lambda _: 0.5)}

ARGUMENTS = {
    "AMSGrad": RATE | BETAS | _epsilon(1e-8),
    "AdEMAMix": RATE
    | BETAS
    | {"beta_3": (0.9999, 0.9375), "alpha": (5.0, 2.0)}
    | _epsilon(1e-8)
    | {"warmup_steps": (0, 4)},
    "AdaBelief": RATE
    | BETAS
    | _epsilon(1e-14)
    | DECAY
    | {"amsgrad": (False, False), "rectify": (True, True)}
    | RECTIFICATION,
    "Adagrad": RATE | {"initial_accumulator_value": (0.1, 0.5)} | _epsilon(1e-7),
    "Adam": _ADAM,
    "AdamW": _ADAMW,
    "AdamWeightDecay": _ADAM
    | DECAY_RATE
    | _unset("include_in_weight_decay", "exclude_from_weight_decay")
    | {"gradient_clip_norm": (1.0, 0.5)},
    "Adan": RATE
    | {"beta_1": (0.98, 0.75), "beta_2": (0.92, 0.875), "beta_3": (0.99, 0.5)}
    | _epsilon(1e-8),
    "AddSign": RATE | {"alpha": (1.0, 1.5)} | _SIGN,
    "Ftrl": RATE
    | {"learning_rate_power": (-0.5, -0.75), "initial_accumulator_value": (0.1, 0.375)}
    | PENALTIES
    | {"l2_shrinkage_regularization_strength": (0.0, 0.25), "beta": (0.0, 0.875)},
    "Lion": RATE | {"beta_1": (0.9, 0.75), "beta_2": (0.99, 0.5)},
    "COCOB": {"alpha": (100.0, 3.0)},
    "ConditionalGradient": RATE
    | {"lambda_": (0.01, 0.5)}
    | _epsilon(1e-7)
    | {"ord": ("fro", "fro")},
    "EpochAdam": _ADAM,
    "EpochAdamW": _ADAMW,
    "LAMB": RATE | BETAS | _epsilon(1e-6) | DECAY_RATE,
    "LARS": RATE
    | {"momentum": (0.9, 0.75)}
    | DECAY_RATE
    | {"eeta": (0.001, 0.5), "nesterov": (False, True), "classic_momentum": (True, False)},
    "MAMGD": RATE | BETAS | {"k": (1e-5, 0.125)} | _epsilon(1e-7) | {"curvature": (False, False)},
    "Muon": RATE
    | {"weight_decay": (0.004, 0.25), "momentum": (0.95, 0.625), "nesterov": (True, False)}
    | {"ns_steps": (5, 3), "rms_rate": (0.2, 0.375)}
    | _unset("exclude_layers")
    | {"adam_lr_ratio": (1.0, 0.5), "adam_beta_1": (0.9, 0.75), "adam_beta_2": (0.999, 0.875)}
    | _epsilon(1e-7),
    "Nadam": RATE | BETAS | _epsilon(1e-8) | {"schedule_decay": (0.004, 0.5)},
    "NovoGrad": RATE
    | BETAS
    | _epsilon(1e-7)
    | DECAY
    | {"grad_averaging": (False, False)}
    | AMSGRAD,
    "PowerSign": RATE | {"alpha": (math.e, 1.5)} | _SIGN,
    "ProximalAdagrad": RATE | {"initial_accumulator_value": (0.1, 0.75)} | PENALTIES,
    "RMSprop": RATE
    | {"rho": (0.9, 0.75), "momentum": (0.0, 0.5)}
    | _epsilon(1e-7)
    | {"centered": (False, True)},
    "RectifiedAdam": RATE | BETAS | _epsilon(1e-7) | DECAY | AMSGRAD | RECTIFICATION,
    "SGD": RATE | {"momentum": (0.0, 0.75), "nesterov": (False, True)},
    "Yogi": RATE
    | {"beta1": (0.9, 0.75), "beta2": (0.999, 0.875)}
    | _epsilon(1e-3)
    | PENALTIES
    | {"initial_accumulator_value": (1e-6, 0.25)},
}


def defaults(name):
    return {argument: default for argument, (default, _) in ARGUMENTS[name].items()}


def other_values(name):
    return {argument: other for argument, (_, other) in ARGUMENTS[name].items()}
