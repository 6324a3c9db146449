"""Every name of `tfa.optimizers`: an adapter where its meaning differs, else talweg's class."""

from keras.optimizers import Optimizer as KerasLegacyOptimizer

from talweg.addons.optimizers.adapters import LAMB, AveragedOptimizerWrapper, LazyAdam
from talweg.addons.optimizers.decoupled import (
    SGDW,
    AdamW,
    DecoupledWeightDecayExtension,
    extend_with_decoupled_weight_decay,
)
from talweg.addons.optimizers.multi import MultiOptimizer
from talweg.optimizers import (
    COCOB,
    SWA,
    AdaBelief,
    ConditionalGradient,
    Lookahead,
    MovingAverage,
    NovoGrad,
    ProximalAdagrad,
    RectifiedAdam,
    Yogi,
)
from talweg.schedules import (
    CyclicalLearningRate,
    ExponentialCyclicalLearningRate,
    Triangular2CyclicalLearningRate,
    TriangularCyclicalLearningRate,
)

__all__ = [
    "COCOB",
    "LAMB",
    "SGDW",
    "SWA",
    "AdaBelief",
    "AdamW",
    "AveragedOptimizerWrapper",
    "ConditionalGradient",
    "CyclicalLearningRate",
    "DecoupledWeightDecayExtension",
    "ExponentialCyclicalLearningRate",
    "KerasLegacyOptimizer",
    "LazyAdam",
    "Lookahead",
    "MovingAverage",
    "MultiOptimizer",
    "NovoGrad",
    "ProximalAdagrad",
    "RectifiedAdam",
    "Triangular2CyclicalLearningRate",
    "TriangularCyclicalLearningRate",
    "Yogi",
    "extend_with_decoupled_weight_decay",
]
