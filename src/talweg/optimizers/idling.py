"""What steps with a zero gradient make of moving averages, in closed form; see `Rule.idle`."""

import math

from talweg.backend import Tensor, native
from talweg.engine import State

_LOG_OF_ZERO = -80.0  # finite, so that zero steps of it are zero
_ALMOST_ZERO = 1e-30


def _log(beta: Tensor) -> Tensor:
    if isinstance(beta, int | float):
        return math.log(beta) if beta else _LOG_OF_ZERO
    return native.maximum(native.log1p(beta - 1), _LOG_OF_ZERO)


def faded(average: Tensor, beta: Tensor, steps: Tensor) -> Tensor:
    return average * native.exp(steps * _log(beta))


def sum_of_powers(beta: Tensor, steps: Tensor) -> Tensor:
    """`beta + beta**2 + ... + beta**steps`, for `beta` up to 1."""
    if not isinstance(beta, int | float):
        log = native.minimum(_log(beta), -_ALMOST_ZERO)
        return -native.expm1(steps * log) / native.expm1(-log)
    if beta == 1:
        return steps
    # `exp` is quicker than `expm1`, and has enough digits unless `beta` is very near 1.
    exponent = steps * _log(beta)
    missing = 1 - native.exp(exponent) if beta < 0.99 else -native.expm1(exponent)
    return missing * (beta / (1 - beta))


def faded_moments(state: State, steps: Tensor, beta_1: Tensor, beta_2: Tensor) -> State:
    return {
        "momentum": faded(state["momentum"], beta_1, steps),
        "velocity": faded(state["velocity"], beta_2, steps),
    }


def coasting(
    state: State, steps: Tensor, beta_1: Tensor, beta_2: Tensor, epsilon: Tensor
) -> Tensor:
    """The sum of `momentum / (sqrt(velocity) + epsilon)` over the steps, as both fade.

    `epsilon` is taken to fade like the root. AMSGrad's `velocity_hat` does not fade.
    """
    if "velocity_hat" in state:
        squares, ratio = state["velocity_hat"], beta_1
    else:
        squares, ratio = state["velocity"], _ratio(beta_1, beta_2)
    spread = native.maximum(native.sqrt(squares) + epsilon, _ALMOST_ZERO)
    return state["momentum"] / spread * sum_of_powers(ratio, steps)


def _ratio(beta_1: Tensor, beta_2: Tensor) -> Tensor:
    are_numbers = isinstance(beta_1, int | float) and isinstance(beta_2, int | float)
    if are_numbers and beta_1 and beta_1**2 >= beta_2:
        raise ValueError(
            "`catch_up` needs `beta_1**2 < beta_2`, or else the steps of an absent row would grow. "
            f"Received: beta_1={beta_1}, beta_2={beta_2}"
        )
    return beta_1 / (beta_2 + _ALMOST_ZERO) ** 0.5
