"""Reads the value that a clip returned."""

import numbers
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from clipcheck.api import Implementation
from clipcheck.capture.tensors import part_of
from clipcheck.core.observation import Reading
from clipcheck.torch_private import local


class LocalNorm(NamedTuple):
    """This rank's value of a norm. If that is a term of a Partial DTensor, the terms are joined afterwards."""

    value: float | None = None
    reduction: str = ""
    team: int | None = None


def _is_scalar(value: Any) -> bool:
    if isinstance(value, Tensor | np.ndarray):
        return all(size == 1 for size in value.shape)
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def as_number(value: Any) -> float | None:
    """Return this rank's value of a scalar or of text such as "inf", and None for anything else."""
    if isinstance(value, Tensor):
        value = local(value).detach()
    if not (_is_scalar(value) or isinstance(value, str)):
        return None
    return float(value.item() if isinstance(value, np.ndarray) else value)


def read_local_norm(value: Any) -> LocalNorm:
    """Return this rank's value of the norm, with no collective."""
    number = None if isinstance(value, str) else as_number(value)
    if not isinstance(value, DTensor) or number is None or len(team := part_of(value).team) == 1:
        return LocalNorm(number)
    partials = [place for place in value.placements if isinstance(place, Partial)]
    reductions = {"norm" if hasattr(place, "norm_type") else place.reduce_op for place in partials}
    return LocalNorm(number, reductions.pop(), min(team)) if len(reductions) == 1 else LocalNorm()


def read_norm(implementation: Implementation, value: Any) -> Reading:
    """Return the norm, and the number that users would log. This is a collective if the value is a DTensor."""
    if value is None:
        return Reading(returned="None", returned_none=True)
    if not _is_scalar(value):
        shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
        return Reading(returned=f"a {type(value).__name__}{shape}")
    if isinstance(value, np.ndarray):
        value = value.item()
    logged = float(implementation.logged(value))  # first, since reducing the value could change what it shows
    return Reading(as_number(value.full_tensor() if isinstance(value, DTensor) else value), logged)
