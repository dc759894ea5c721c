"""The checks on the returned value: `norm`, `logged`, `ranks_agree` and `nonfinite`."""

import math
from collections.abc import Sequence

from clipcheck.core.floats import round_to, spacing
from clipcheck.core.records import BITWISE, BOUNDED, OUTSIDE, Call, Check
from clipcheck.core.text import name_ranks


def same(one: float | None, other: float | None) -> bool:
    return one == other or (one != one and other != other)


def relative_error(got: float, due: float) -> float:
    if got == due:
        return 0.0
    return abs(got - due) / abs(due) if due and math.isfinite(got) else math.inf


def by_value(values: Sequence[float | None], ranks: Sequence[int] | None = None) -> str:
    """'1.5 on ranks 0, 1; 2.5 on rank 2'."""
    groups: dict[str, list[int]] = {}
    for rank in range(len(values)) if ranks is None else ranks:
        groups.setdefault(repr(values[rank]), []).append(rank)
    shown = [f"{value} on {name_ranks(members)}" for value, members in groups.items()]
    return "; ".join(shown[:8]) + ("; ..." if len(shown) > 8 else "")


def compare(values: Sequence[float], due: float, bound: float, dtype: str) -> Check:
    """Grade one number from each rank against the value that is due."""
    errors = [relative_error(value, due) for value in values]
    worst = max(errors)
    ulps = math.inf
    if math.isfinite(worst):
        rounded = round_to([due, *set(values)], dtype)
        ulps = float(abs(rounded[1:] - rounded[0]).max() / spacing(due, dtype))
    wrong = tuple(rank for rank, error in enumerate(errors) if error > bound)
    if not wrong and not ulps:
        return Check(BITWISE, worst, bound, 0.0)
    message = f"got {by_value(values, wrong or None)}; should be {due!r}"
    return Check(OUTSIDE if wrong else BOUNDED, worst, bound, ulps, message, wrong)


def check_norms(call: Call) -> dict[str, Check]:
    expected, readings = call.expected, call.readings
    checks = {}
    for name in ("norm", "logged"):
        values = [getattr(reading, name) for reading in readings]
        if missing := tuple(rank for rank, value in enumerate(values) if value is None):
            what = readings[missing[0]].returned
            message = f"got {what} on {name_ranks(missing)}; should be {expected.norm!r}"
            checks[name] = Check(OUTSIDE, message=message, ranks=missing)
        else:
            checks[name] = compare(values, expected.norm, expected.bounds.norm, expected.dtype)
    norms = [reading.norm for reading in readings]
    others = tuple(rank for rank, norm in enumerate(norms) if not same(norm, norms[0]))
    message = f"got {by_value(norms)}; should be the same on all" if others else ""
    checks["ranks_agree"] = Check(OUTSIDE if others else BITWISE, message=message, ranks=others)
    return checks


def check_nonfinite(call: Call) -> dict[str, Check]:
    """Either every rank raises, or none does and none sees a finite norm."""
    readings, due = call.readings, call.expected.norm
    quiet = tuple(rank for rank, reading in enumerate(readings) if not reading.raised)
    if not quiet:
        return {"nonfinite": Check()}
    if len(quiet) < len(readings) or call.expected.must_raise:
        why = "error_if_nonfinite=True" if call.expected.must_raise else "the others did"
        message = f"{name_ranks(quiet)} did not raise on a norm of {due!r}, although {why}"
        return {"nonfinite": Check(OUTSIDE, message=message, ranks=quiet)}
    checks = {}
    for name, field in (("nonfinite", "norm"), ("logged", "logged")):
        values = [getattr(reading, field) for reading in readings]
        finite = tuple(rank for rank, value in enumerate(values) if value is None or math.isfinite(value))
        message = f"got {by_value(values, finite)}; should be {due!r} on every rank" if finite else ""
        checks[name] = Check(OUTSIDE if finite else BITWISE, message=message, ranks=finite)
    return checks
