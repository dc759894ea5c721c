"""What one device gives: NumPy, float64, whole gradients. Shares no code with anything it judges."""

import math

import numpy as np


def norm(gradients: np.ndarray, p: float) -> float:
    """Return the p-norm of all elements, each counted once."""
    sizes = np.abs(gradients).astype(np.float64, copy=False).ravel()
    if sizes.size == 0:
        return 0.0
    if math.isinf(p):
        return float(sizes.max())
    with np.errstate(over="ignore"):
        total = float((sizes**p).sum())
    return math.sqrt(total) if p == 2 else total ** (1 / p)


def coefficient(norm: float, max_norm: float | None, eps: float) -> float:
    """Return the factor by which a clip scales every gradient."""
    if max_norm is None or norm + eps == 0:
        return 1.0
    return float(np.minimum(1.0, max_norm / (norm + eps)))
