"""Keeping the forked workers that read data alive, when a whole job gets a signal.

A run that waits for a dead worker's batch would never come to save.
"""

import mmap
import os
import signal
import threading
import time
from collections.abc import Iterable

_spared: set[signal.Signals] = set()
_parent_is_signalled = mmap.mmap(-1, 1)  # which the workers share


def spare_from(numbers: Iterable[signal.Signals]) -> None:
    """It holds for those that are forked from now on."""
    _spared.clear()
    _spared.update(numbers)
    _parent_is_signalled[0] = False


def note_signal() -> None:
    _parent_is_signalled[0] = True


def _spare_this_worker() -> None:
    if numbers := set(_spared):
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        threading.Thread(target=_end_with_parent, args=(numbers, os.getppid()), daemon=True).start()


def _end_with_parent(numbers: set[signal.Signals], parent: int) -> None:
    received = signal.sigwaitinfo(numbers)
    time.sleep(0.02)  # a parent that has signalled its whole group notes that meanwhile
    later = None if _parent_is_signalled[0] else received
    while os.getppid() == parent:
        if later and later.si_signo == signal.SIGTERM and later.si_pid in (parent, os.getpid()):
            os._exit(0)  # such as by a pool's `terminate`
        later = signal.sigtimedwait(numbers, 0.2)
    os._exit(128 + received.si_signo)


if hasattr(signal, "sigwaitinfo"):
    os.register_at_fork(after_in_child=_spare_this_worker)
