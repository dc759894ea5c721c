"""Finds the one unusual thing about a call without which it is right."""

import math

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Norms, OnlyWith
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.probing import Trigger
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis.formula import narrower_format
from clipcheck.diagnosis.judged_call import JudgedCall


def carried_over(call: JudgedCall, check: CheckName) -> Cause | None:
    """Return a cause if the check passes when no other call comes first."""
    return call.cause(CauseKind.STALE, check) if call.is_cured_by(Trigger.HISTORY, check) else None


def triggered(call: JudgedCall, check: CheckName) -> Cause | None:
    """Return a cause if the check passes at an ordinary scale, dtype, memory layout or way of passing arguments."""
    seen = Norms(call.norms, call.expected.norm) if check is CheckName.NORM else call.quote(check)
    for variant in call.variants:
        if variant.trigger in (Trigger.HISTORY, Trigger.THRESHOLD) or check in call.run(variant).failed:
            continue
        if kind := _kind(call, check, variant.trigger):
            return call.cause(kind, check, OnlyWith(variant.trigger, variant.keywords, seen))
    return None


def _kind(call: JudgedCall, check: CheckName, trigger: Trigger) -> CauseKind | None:
    expected, norms = call.expected, [norm or 0.0 for norm in call.norms]
    if trigger in (Trigger.PARTIAL_AVG, Trigger.PARTIAL_EXTREME) and check is CheckName.NORM:
        return CauseKind.REDUCE_OP
    if trigger in (Trigger.DTYPE, Trigger.MIXED_DTYPES) and check is CheckName.NORM and (kind := _out_of_range(call)):
        return kind if trigger is Trigger.DTYPE else None  # bf16 throughout cures that too, by its wider range
    if trigger not in (Trigger.SCALE, Trigger.DTYPE):
        return CauseKind.TRIGGER
    if check is CheckName.NORM and not all(map(math.isfinite, norms)):
        return CauseKind.OVERFLOW
    if trigger is Trigger.DTYPE or (check is CheckName.NORM and _has_rounded_exponents(call)):
        return CauseKind.PRECISION
    is_subnormal = expected.dtype == "fp16" and max(norms) < 2 * expected.norm  # such squares can also round up
    if check is CheckName.NORM and expected.norm < 1 and (max(norms) < expected.norm or is_subnormal):
        return CauseKind.UNDERFLOW
    if narrower_format(call.verdict.checks[check].error or math.inf, expected.dtype):
        return None  # the variant may pass only because a 16-bit gradient widens its bound
    return CauseKind.TRIGGER


def _has_rounded_exponents(call: JudgedCall) -> bool:
    """Return whether the norm is what p and 1/p give once they are rounded to 16 bits, as torch's `pow` may round them.

    That error grows with the logarithm of the norm, so it looks like an underflow or an overflow that is setting in.
    """
    expected, p = call.expected, call.expected.p
    if expected.dtype not in ("bf16", "fp16") or math.isinf(p) or not expected.norm:
        return False
    power = float(round_to(p, expected.dtype)) * float(round_to(1 / p, expected.dtype))
    tolerance = 4 * FORMATS[expected.dtype].roundoff
    if math.isclose(expected.norm**power, expected.norm, rel_tol=tolerance / 2):
        return False  # the exponents explain no more than rounding does
    return all(math.isclose(norm or 0.0, expected.norm**power, rel_tol=tolerance) for norm in call.norms)


def _out_of_range(call: JudgedCall) -> CauseKind | None:
    """Return overflow or underflow if the norm looks so, and its p-th power does not fit some gradient's dtype."""
    expected, norms = call.expected, [norm or 0.0 for norm in call.norms]
    if math.isinf(expected.p) or not expected.norm:
        return None
    exponent = expected.p * math.log2(expected.norm)
    formats = [FORMATS[param.dtype] for param in call.params]
    if not all(map(math.isfinite, norms)):
        return CauseKind.OVERFLOW if any(exponent > math.log2(format.largest) for format in formats) else None
    is_subnormal = any(exponent < format.lowest_exponent + format.digits - 1 for format in formats)
    return CauseKind.UNDERFLOW if is_subnormal and max(norms) < 2 * expected.norm else None
