"""Checkpoints that keep the best K, survive a kill, and resume exactly."""

from talweg.checkpoints.saver import ModelSaver
from talweg.checkpoints.trained_loading import load_trained
from talweg.checkpoints.warm_start import WarmStart
from talweg.store.files import CheckpointError
from talweg.store.ranking import Candidate

__all__ = ["Candidate", "CheckpointError", "ModelSaver", "WarmStart", "load_trained"]
