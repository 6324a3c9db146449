"""Keras optimizers."""

from talweg.optimizers.adagrad import Adagrad
from talweg.optimizers.adam import Adam, AdamW, LazyAdam
from talweg.optimizers.amsgrad import AMSGrad, LazyAMSGrad
from talweg.optimizers.mamgd import MAMGD
from talweg.optimizers.nadam import LazyNadam, Nadam
from talweg.optimizers.rmsprop import RMSprop
from talweg.optimizers.sgd import SGD
from talweg.optimizers.sign import AddSign, LazyAddSign, LazyPowerSign, PowerSign

__all__ = [
    "MAMGD",
    "SGD",
    "AMSGrad",
    "Adagrad",
    "Adam",
    "AdamW",
    "AddSign",
    "LazyAMSGrad",
    "LazyAdam",
    "LazyAddSign",
    "LazyNadam",
    "LazyPowerSign",
    "Nadam",
    "PowerSign",
    "RMSprop",
]
