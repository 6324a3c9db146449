"""Loading the state of an optimizer that knew weights which had been frozen since its build.

Keras builds a loaded model's optimizer for the trainable weights alone. So a file says which of
its state belongs to frozen ones, and that is left out.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from talweg.backend import Variable
from talweg.engine.state.slots import owners_of

FROZEN_WEIGHTS = "frozen_weights"
"""In a file: places among the weights that the optimizer was built with."""

FROZEN_POSITIONS = "frozen_positions"
"""In a file: the positions of those weights' state."""


def describe_frozen(weights: Sequence[Variable], state: Sequence[Variable]) -> dict[str, Any]:
    frozen = [place for place, weight in enumerate(weights) if not weight.trainable]
    if not frozen:
        return {}
    owners, wanted = owners_of(state, weights), set(frozen)
    positions = [position for position, owner in enumerate(owners) if owner.weight in wanted]
    return {FROZEN_WEIGHTS: np.asarray(frozen), FROZEN_POSITIONS: np.asarray(positions, "int64")}


def without_places(values: Sequence[Any], places: Any) -> list[Any]:
    left_out = set(np.asarray(places).tolist())
    return [value for place, value in enumerate(values) if place not in left_out]
