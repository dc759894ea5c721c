"""Reads the value that a clip returned."""

import numbers
from typing import Any

import numpy as np
import torch
from torch.distributed.tensor import DTensor

from clipcheck.api import Implementation
from clipcheck.core.observation import Reading


def read_norm(implementation: Implementation, value: Any) -> Reading:
    """Return the norm, and the number that users would log. This is a collective if the value is a DTensor."""
    if value is None:
        return Reading(returned="None", returned_none=True)
    is_scalar = isinstance(value, torch.Tensor | np.ndarray) and all(size == 1 for size in value.shape)
    if not is_scalar and (not isinstance(value, numbers.Real) or isinstance(value, bool)):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        return Reading(returned=f"a {type(value).__name__}{shape}")
    if isinstance(value, np.ndarray):
        value = value.item()
    logged = float(implementation.logged(value))  # first, since reducing the value could change what it shows
    return Reading(float(value.full_tensor() if isinstance(value, DTensor) else value), logged)
