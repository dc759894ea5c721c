"""The checks on the returned value: `norm`, `logged`, `ranks_agree` and `nonfinite`."""

import math
from collections.abc import Sequence
from typing import cast

from clipcheck.core.floats import round_to, spacing
from clipcheck.core.observation import Observation
from clipcheck.core.text import by_value, name_ranks
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName


def same(one: float | None, other: float | None) -> bool:
    """Return whether two values are equal, or both NaN."""
    return one == other or (one != one and other != other)


def relative_error(got: float, expected: float) -> float:
    """Return the error as a share of the expected value, which is infinite if that is 0."""
    if got == expected:
        return 0.0
    return abs(got - expected) / abs(expected) if expected and math.isfinite(got) else math.inf


def compare(values: Sequence[float], expected: float, bound: float, dtype: str) -> Check:
    """Grade one number from each rank against the expected value."""
    errors = [relative_error(value, expected) for value in values]
    worst = max(errors)
    ulps = math.inf
    if math.isfinite(worst):
        rounded = round_to([expected, *set(values)], dtype)
        ulps = float(abs(rounded[1:] - rounded[0]).max() / spacing(expected, dtype))
    wrong = tuple(rank for rank, error in enumerate(errors) if error > bound)
    if not wrong and not ulps:
        return Check(BITWISE, worst, bound, 0.0)
    message = f"got {by_value(values, wrong or None)}; should be {expected!r}"
    return Check(OUTSIDE if wrong else BOUNDED, worst, bound, ulps, message, wrong)


def check_norms(call: Observation) -> dict[CheckName, Check]:
    """Make the checks `norm`, `logged` and `ranks_agree` on a call whose expected norm is finite."""
    expected, readings = call.expected, call.readings
    norms = [reading.norm for reading in readings]
    checks = {}
    for name, values in ((CheckName.NORM, norms), (CheckName.LOGGED, [reading.logged for reading in readings])):
        if missing := tuple(rank for rank, value in enumerate(values) if value is None):
            what = readings[missing[0]].returned
            message = f"got {what} on {name_ranks(missing)}; should be {expected.norm!r}"
            checks[name] = Check(OUTSIDE, message=message, ranks=missing)
        else:
            checks[name] = compare(cast(list[float], values), expected.norm, expected.bounds.norm, expected.dtype)
    others = tuple(rank for rank, norm in enumerate(norms) if not same(norm, norms[0]))
    message = f"got {by_value(norms)}; should be the same on all" if others else ""
    checks[CheckName.RANKS_AGREE] = Check(OUTSIDE if others else BITWISE, message=message, ranks=others)
    return checks


def check_nonfinite(call: Observation) -> dict[CheckName, Check]:
    """Check a call with a non-finite norm. Either every rank raises, or none does and none sees a finite norm."""
    readings, expected = call.readings, call.expected.norm
    quiet = tuple(rank for rank, reading in enumerate(readings) if not reading.raised)
    if not quiet:
        return {CheckName.NONFINITE: Check()}
    if len(quiet) < len(readings) or call.expected.must_raise:
        why = "error_if_nonfinite=True" if call.expected.must_raise else "the others did"
        message = f"{name_ranks(quiet)} did not raise on a norm of {expected!r}, although {why}"
        return {CheckName.NONFINITE: Check(OUTSIDE, message=message, ranks=quiet)}
    checks = {}
    norms, logged = [reading.norm for reading in readings], [reading.logged for reading in readings]
    for name, values in ((CheckName.NONFINITE, norms), (CheckName.LOGGED, logged)):
        finite = tuple(rank for rank, value in enumerate(values) if value is None or math.isfinite(value))
        message = f"got {by_value(values, finite)}; should be {expected!r} on every rank" if finite else ""
        checks[name] = Check(OUTSIDE if finite else BITWISE, message=message, ranks=finite)
    return checks
