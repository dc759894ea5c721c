"""Measures the power of a tensor on its own device: the sum of |g|^p or, for the inf norm, the largest |g|."""

import math

import torch
from torch import Tensor


def power_in_place(values: Tensor, p: float) -> Tensor:
    """Return the power of some values in float64, and overwrite them."""
    if math.isinf(p):
        return values.abs_().amax()
    return values.mul_(values).sum() if p == 2 else values.abs_().pow_(p).sum()


def power_by_rows(matrix: Tensor, p: float) -> Tensor:
    """Return the power of a matrix without a copy. Each row's sum is short enough for fp32, and fp64 joins the rows."""
    if math.isinf(p):
        return matrix.amax().maximum(-matrix.amin()).double()
    row_norms = matrix.abs().sum(1) if p == 1 else torch.linalg.vector_norm(matrix, p, dim=1)
    return power_in_place(row_norms.double(), p)


def total_power(of_chunks: list[Tensor], p: float) -> float:
    """Return the power of a tensor, given those of its chunks."""
    if len(of_chunks) <= 1:
        return float(of_chunks[0]) if of_chunks else 0.0
    powers = torch.stack(of_chunks)
    return float(powers.amax() if math.isinf(p) else powers.sum())


def torch_error(values: Tensor, p: float, true_norm: float) -> float:
    """Return the relative error of torch's own norm of some values, taken in fp32 or wider."""
    if math.isinf(p) or not 0 < true_norm < math.inf:
        return 0.0
    norm = float(torch.linalg.vector_norm(values, p, dtype=torch.promote_types(values.dtype, torch.float32)))
    return abs(norm / true_norm - 1) if 0 < norm < math.inf else 0.0
