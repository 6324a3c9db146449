"""What happens when a program asks for a part of Addons that talweg lacks."""

from collections.abc import Callable
from typing import NoReturn


def refusal(module: str) -> Callable[[str], NoReturn]:
    def refuse(name: str) -> NoReturn:
        raise AttributeError(
            f"talweg does not cover `{module}.{name}`. Of TensorFlow Addons, it has "
            "`tfa.optimizers` and `tfa.callbacks.AverageModelCheckpoint`; much of the rest is in "
            "`keras.layers`, `keras.losses`, `keras.metrics` and `keras.ops.image`."
        )

    return refuse
