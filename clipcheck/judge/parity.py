"""The `parity` check: one implementation, the same logical gradients, two layouts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from clipcheck.core.expected import Expected
from clipcheck.core.floats import round_to, spacing
from clipcheck.core.observation import Observation
from clipcheck.core.training import Arrays
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge.norms import relative_error
from clipcheck.judge.wholes import common_coefficient


@dataclass(frozen=True)
class Side:
    """What one layout gave: named arrays, each with the relative bound that it had to meet by itself."""

    layout: str
    values: Mapping[str, np.ndarray]
    bounds: Mapping[str, float]
    norms: tuple[float, ...] = ()
    """As they were returned. Those among the values are rounded to the gradients' dtype."""


def observed_side(layout: str, call: Observation, verdict: Verdict) -> Side:
    """Return what one call gave. Every shard of it must know its position."""
    norms = np.array([reading.norm for reading in call.readings], dtype=float)
    gradients = {param.name: np.zeros(param.shape) for param in call.params}
    for shard in call.clipped:
        gradients[shard.param][shard.window] = shard.after.reshape(shard.part.shape)
    coefficients = list(verdict.coefficients.values())
    if coefficients and CheckName.COEFFICIENT not in verdict.failed():  # one rank's reading is off by a rounding
        coefficients = [common_coefficient(call) or 0.0]
    return _side(layout, call.expected, norms, np.array(coefficients), gradients)


def expected_side(expected: Expected, gradients: Arrays) -> Side:
    """Return what one device makes of these whole gradients."""
    clipped = {name: round_to(expected.coefficient * values, expected.dtype) for name, values in gradients.items()}
    return _side("the reference", expected, np.array([expected.norm]), np.array([expected.coefficient]), clipped)


def _side(layout: str, expected: Expected, norms: np.ndarray, coefficients: np.ndarray, gradients: Arrays) -> Side:
    values = {"the norm": round_to(norms, expected.dtype)}
    if coefficients.size:
        values["the coefficient"] = round_to(coefficients, expected.dtype)
    values |= {f"the gradient of {name}": whole for name, whole in gradients.items()}
    bounds = dict.fromkeys(values, expected.bounds.element(expected.dtype))
    return Side(layout, values, bounds | {"the norm": expected.bounds.norm}, tuple(norms.tolist()))


def check_parity(side: Side, baseline: Side, dtype: str) -> Check:
    """Compare two sides. Two right results differ by no more than their two bounds together."""
    checks = [_compare(name, side, baseline, dtype) for name in side.values if name in baseline.values]
    worst = max(checks, key=lambda check: check.severity, default=Check())
    if worst.grade != BITWISE:
        return worst
    # Like any other check, it has an error of 0 only if the bits are equal before they are rounded.
    errors = [relative_error(norm, baseline.norms[0]) for norm in side.norms if math.isfinite(norm)]
    return replace(worst, error=max(errors, default=0.0))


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
