"""The process-wide random generators of Python, NumPy and torch."""

import hashlib
import os
import random
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

one_at_a_time = threading.RLock()
"""Held by whoever draws, as TensorFlow reads data ahead in a thread."""


def _free_in_worker() -> None:
    """The thread that held it was not forked."""
    global one_at_a_time
    one_at_a_time = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_free_in_worker)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def get_state() -> dict[str, Any]:
    with one_at_a_time:
        version, words, spare = random.getstate()
        generator = _torch_generator()
        return {
            "python": (version, np.array(words, "uint32"), spare),
            "numpy": np.random.get_state(legacy=False),
            "torch": generator and generator.get_state().numpy(),
        }


def set_state(state: dict[str, Any]) -> None:
    with one_at_a_time:
        version, words, spare = state["python"]
        random.setstate((version, tuple(words.tolist()), spare))
        np.random.set_state(state["numpy"])
        if (generator := _torch_generator()) and state["torch"] is not None:
            held = generator.get_state()
            held.numpy()[:] = state["torch"]
            generator.set_state(held)


def branch_off(name: object) -> None:
    """What Python and NumPy draw next follows from their state and from the name."""
    with one_at_a_time:
        random.seed(seed_for(name, random.getrandbits(64)))
        np.random.seed(seed_for(name, np.random.bytes(8)))


def torch_seed() -> int:
    generator = _torch_generator()
    return int(generator.initial_seed()) if generator else 0


def seed_torch(seed: int) -> None:
    torch = sys.modules["torch"]
    # Seeding all devices is slow where there is none.
    (torch if torch.accelerator.is_available() else torch.default_generator).manual_seed(seed)


def seed_for(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:4])


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """What is drawn within follows from the seed alone, and what is drawn outside is as before."""
    with one_at_a_time:
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        generator = _torch_generator()
        torch = generator and generator.get_state()
        random.seed(seed)
        np.random.seed(seed)
        if generator:
            generator.manual_seed(seed)
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            if generator:
                generator.set_state(torch)
