"""Stopping a run of `KeepCheckpoints.fit`, and starting it again."""

import signal
from contextlib import contextmanager

import keras
import pytest


@contextmanager
def ctrl_c_heeded():
    """A shell starts its background jobs with that signal ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


class Stop(keras.callbacks.Callback):
    """Presses Ctrl-C during the batch with this number, counted from the process's start.

    A negative number counts the batches of validation.
    """

    def __init__(self, at=None):
        self.at, self.seen, self.validated = at, [], 0

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append((self.epoch, batch))
        if len(self.seen) == self.at:
            signal.raise_signal(signal.SIGINT)

    def on_test_batch_begin(self, batch, logs=None):
        self.validated += 1
        if -self.validated == self.at:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def interrupted():
    with ctrl_c_heeded(), pytest.raises(KeyboardInterrupt):
        yield


def run_in_pieces(script, folder, stops):
    """Returns the last start's result, and the batches of all starts."""
    seen = []
    for stop in map(Stop, stops):
        keras.utils.set_random_seed(0)
        with interrupted():
            script(folder, stop)
        seen += stop.seen
    keras.utils.set_random_seed(0)
    result = script(folder, last := Stop())
    return result, seen + last.seen
