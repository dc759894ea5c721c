"""Finds out in how many bits a job computes. `core.precision` says what follows from that."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from clipcheck import torch_private
from clipcheck.core.floats import NAMES
from clipcheck.core.simulated import is_simulated

_SAMPLE = 256
_LOW_BITS = 0x3F
_NEAR = 3
_CONVOLUTIONS = (
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
    nn.RNNBase,
)
"""cuDNN runs these, in TF32 unless it is told otherwise."""


def declared_dtypes(modules: Iterable[nn.Module]) -> set[str]:
    """Return the dtypes in which FSDP's mixed-precision policies compute and reduce."""
    policies = [torch_private.fully_shard_policy(each) for each in modules if isinstance(each, FSDPModule)]
    policies += [each.mixed_precision for each in modules if isinstance(each, FullyShardedDataParallel)]
    names = {str(dtype).removeprefix("torch.") for each in policies for dtype in (each.param_dtype, each.reduce_dtype)}
    return {NAMES[name] for name in names & NAMES.keys()}


def product_dtypes(modules: Iterable[nn.Module], device: torch.device) -> set[str]:
    """Return what the fp32 inputs of the model's matrix products and convolutions are rounded to."""
    found = {matmul_dtype(device)}
    has_convolution = any(isinstance(each, _CONVOLUTIONS) for each in modules)
    if has_convolution and is_real_gpu(device) and torch_private.uses_tf32(is_convolution=True):
        found.add("tf32")
    return found


def is_real_gpu(device: torch.device) -> bool:
    """Return whether CUDA's kernels compute on this device."""
    return device.type == "cuda" and not is_simulated(device)


def matmul_dtype(device: torch.device) -> str:
    """Return "fp32", "tf32" or "bf16": what a product of fp32 matrices rounds its inputs to.

    Many scripts ask for less precision, and few CPUs grant it, so there it is tried. They compute for simulated GPUs.
    """
    if is_real_gpu(device):
        return "tf32" if torch_private.uses_tf32(is_convolution=False) else "fp32"
    with torch_private.without_autocast(), torch_private.without_torch_function():
        values = torch.full((64, 64), 1 + 2.0**-9 + 2.0**-20, dtype=torch.float32, device="cpu")
        kept = float((values @ torch.eye(64, dtype=torch.float32, device="cpu"))[0, 0])
    return {1.0: "bf16", 1 + 2.0**-9: "tf32"}.get(kept, "fp32")


def came_from_16_bits(grad: Tensor, ranks: int = 1) -> bool | None:
    """Return whether an fp32 gradient is a short sum of 16-bit values, as under autocast, or None if it does not show.

    Most such sums end in six zero bits, which one in 64 other values does. A mean over a number of ranks that is no
    power of two is multiplied back, and then lies within a few roundings of a value that ends in eight.
    """
    if grad.dtype != torch.float32 or not grad.numel():
        return None
    positions = np.unique(np.linspace(0, grad.numel() - 1, _SAMPLE).astype(np.int64))
    values = grad.take(torch.from_numpy(positions).to(grad.device)).cpu().numpy()
    values = values[values != 0]
    if not values.size:
        return None
    if np.mean(values.view(np.int32) & _LOW_BITS == 0) > 0.5:
        return True
    odd_part = ranks // (ranks & -ranks)
    for divisor in (number for number in range(3, odd_part + 1, 2) if odd_part % number == 0):
        sums = (values * np.float32(divisor)).view(np.int32)
        if np.mean((sums + _NEAR) & 0xFF <= 2 * _NEAR) > 0.4:
            return True
    return False
