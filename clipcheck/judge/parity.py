"""The `parity` check: one implementation, the same logical gradients, two layouts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from clipcheck.core.floats import spacing
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check


@dataclass(frozen=True)
class Side:
    """What one layout gave: named arrays, each with the relative bound that it had to meet by itself."""

    layout: str
    values: Mapping[str, np.ndarray]
    bounds: Mapping[str, float]


def check_parity(side: Side, baseline: Side, dtype: str) -> Check:
    """Two right results differ by no more than their two bounds together."""
    checks = [_compare(name, side, baseline, dtype) for name in side.values if name in baseline.values]
    return max(checks, key=lambda check: check.severity, default=Check())


def _compare(name: str, side: Side, baseline: Side, dtype: str) -> Check:
    got, expected = np.broadcast_arrays(side.values[name], baseline.values[name])
    bound = side.bounds[name] + baseline.bounds[name]
    if np.array_equal(got, expected, equal_nan=True):
        return Check(BITWISE, 0.0, bound, 0.0)
    miss = np.nan_to_num(np.abs(got - expected), nan=math.inf, posinf=math.inf).ravel()
    worst = int(np.argmax(miss))
    scale = float(np.abs(expected).max())
    error = float(miss[worst]) / scale if 0 < scale < math.inf else math.inf
    message = (
        f"{name} is {float(got.flat[worst])!r} on {side.layout} and {float(expected.flat[worst])!r} "
        f"on {baseline.layout}; should be the same"
    )
    ulps = float(miss[worst]) / float(spacing(scale, dtype))
    return Check(BOUNDED if error <= bound else OUTSIDE, error, bound, ulps, message)
