"""Finds out in how many bits a job computes, and so how far rounding can take its gradients from a reference's."""

import math
import statistics
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from clipcheck.core.floats import FORMATS, NAMES
from clipcheck.judge.tensors import MULTIPLE
from clipcheck.torch_private import fully_shard_policy

WIDEST = 0.25
"""A factor of 2, or one of two equal terms left out, is an error of at least 1/2. The bound stays at half of that."""
_SAMPLE = 256
_LOW_BITS = 0x3F


def declared_dtypes(modules: Iterable[nn.Module]) -> set[str]:
    """Return the dtypes in which FSDP's mixed-precision policies compute and reduce."""
    policies = [fully_shard_policy(each) for each in modules if isinstance(each, FSDPModule)]
    policies += [each.mixed_precision for each in modules if isinstance(each, FullyShardedDataParallel)]
    names = {str(dtype).removeprefix("torch.") for each in policies for dtype in (each.param_dtype, each.reduce_dtype)}
    return {NAMES[name] for name in names & NAMES.keys()}


def came_from_16_bits(grad: Tensor) -> bool | None:
    """Return whether an fp32 gradient is a short sum of 16-bit values, as under autocast, or None if it does not show.

    Most such sums end in six zero bits, which one in 64 other values does.
    """
    if grad.dtype != torch.float32 or not grad.numel():
        return None
    positions = np.unique(np.linspace(0, grad.numel() - 1, _SAMPLE).astype(np.int64))
    values = grad.take(torch.from_numpy(positions).to(grad.device)).cpu().numpy()
    bits = values[values != 0].view(np.int32)
    return bool(np.mean(bits & _LOW_BITS == 0) > 0.5) if bits.size else None


def default_rtol(stored: str, computed: str, factors: Sequence[float], residuals: Sequence[float]) -> float:
    """Return how far a right gradient may be from the reference's, as a share of that.

    Each gradient is `factor` times the reference's, plus a `residual` at right angles to it. Rounding in 16 bits
    leaves the typical factor at 1, and gives every parameter a residual that grows with the model's depth. A fault
    changes the factor, or only some parameters, or most of the digits. So the median residual measures the rounding.
    """
    half_the_digits = math.sqrt(FORMATS[stored].roundoff)
    roundoff = FORMATS[computed].roundoff
    if FORMATS[computed].digits >= FORMATS["fp32"].digits or not factors:
        return max(half_the_digits, math.sqrt(roundoff))
    measured = statistics.median_low(residuals)
    is_rounding = measured <= math.sqrt(roundoff) and abs(statistics.median(factors) - 1) <= MULTIPLE * roundoff
    allowed = MULTIPLE * (max(measured, roundoff) if is_rounding else roundoff)
    return max(half_the_digits, min(allowed, WIDEST))
