"""The base that runs a rule, densely or on touched rows. Import from here to write your own."""

from talweg.backend import native
from talweg.engine.optimizer import RuleOptimizer
from talweg.engine.options import Options
from talweg.engine.rule import Slot
from talweg.engine.step import State, Step

__all__ = ["Options", "RuleOptimizer", "Slot", "State", "Step", "native"]
