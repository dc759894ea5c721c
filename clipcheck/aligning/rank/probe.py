"""Chooses the factors by which the probe step scales each parameter's gradient, so that any clip must act.

A small gradient gets a larger factor, so that a clip which miscounts it is off by a large share. Each factor is a power
of two, which changes no rounding. All ranks need the same: the first to ask leaves its own in the process group's
store. That takes no collective, for which the stages of a pipeline would never be ready at once.
"""

import math
from collections.abc import Callable

import torch.distributed as dist

from clipcheck import torch_private
from clipcheck.capture.leaves import Address
from clipcheck.recording.rank.step import StepSizes

_ABOVE_THE_LIMIT = 4
_ABOVE_ANY_LIMIT, _ABOVE_ANY_LIMIT_IN_FP16 = 2.0**16, 2.0**8
_LEAST_EXPONENT, _MOST_EXPONENT, _MOST_BOOST = 4, 48, 6
"""Even a clip that acts by itself gets larger gradients, which shows whether it is given them at all."""
_UNKNOWN_NORM = 2.0**-8


def _agreed(name: str, exponent: int) -> int:
    if not dist.is_initialized():
        return exponent
    return int(torch_private.default_store().compare_set(f"clipcheck/probe/{name}", "", str(exponent)))


def _common_exponent(earlier: StepSizes) -> int:
    wanted = _ABOVE_ANY_LIMIT_IN_FP16 if earlier.has_fp16 else _ABOVE_ANY_LIMIT
    if earlier.max_norm:
        wanted = _ABOVE_THE_LIMIT * earlier.max_norm
    norm = earlier.norm if 0 < earlier.norm < math.inf else _UNKNOWN_NORM
    return min(max(math.ceil(math.log2(wanted / norm)), 0 if earlier.has_fp16 else _LEAST_EXPONENT), _MOST_EXPONENT)


def factors_after(earlier: StepSizes) -> Callable[[Address], float]:
    """Return the factor of each parameter, given the sizes of the gradients in the step before."""
    common = _agreed("", _common_exponent(earlier))
    largest = max((norm for _, norm in earlier.given.values()), default=0.0)
    factors = {}
    for address, (name, norm) in earlier.given.items():
        boost = min(int(math.log2(largest / norm)), _MOST_BOOST) if norm else 0
        factors[address] = 2.0 ** (common + _agreed(name, boost))
    return lambda address: factors.get(address, 2.0**common)
