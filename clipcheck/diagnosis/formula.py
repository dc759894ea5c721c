"""Tests the formula of the norm, by probes with one or two non-zero elements, which no mesh can confuse."""

import math
from typing import Literal, NamedTuple

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.param_layout import ParamLayout, Role
from clipcheck.core.probing import Spike
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis.judged_call import JudgedCall

_TOLERANCE = 0.01
"""It is wide, so that a norm held in 16 bits is not taken for another formula."""


class _Answers(NamedTuple):
    """What rank 0 returned for each probe, in the order in which they were made."""

    three: float
    six: float
    three_again: float
    minus_three: float
    nothing: float
    two_elements: float = math.nan
    """3 and 4 in one tensor."""
    two_tensors: float = math.nan
    """3 in one tensor, and 4 in another."""
    other_tensor: float = math.nan
    """That 4 alone."""


def explain(call: JudgedCall) -> Cause | None:
    """Return the fault in the formula, if there is one that accounts for the failing call."""
    answers = _measure(call)
    fault = _interpret(answers, call.expected.p) if answers else None
    if fault is None:
        return None
    kind, evidence = fault
    match kind, evidence:
        case CauseKind.CONSTANT, ev.Constant(value) if any(norm != value for norm in call.norms):
            return None
        case _, ev.Offset(value) if any(abs((norm or 0) - call.expected.norm) > 1.01 * value for norm in call.norms):
            return None
    return call.cause(kind, CheckName.NORM, evidence)


def _first_copy(param: ParamLayout, least: int) -> np.ndarray:
    """Return 1 for the ranks that hold `least` elements of the first shard, or of its first Partial term."""
    index = tuple(0 if role in (Role.SPLIT, Role.PARTIAL) else slice(None) for role in param.roles.values())
    chosen = np.zeros(param.sizes.size)
    chosen[param.ranks[index]] = 1
    return np.where(param.sizes >= least, chosen, 0.0)


def _measure(call: JudgedCall) -> _Answers | None:
    least = 2 if any(_first_copy(param, 2)[0] for param in call.params) else 1  # a shrunk case may have no two
    usable = (param for param in call.params if _first_copy(param, least)[0])
    first = next(usable, None)
    if first is None or not call.can_probe:
        return None

    def spike(param: ParamLayout, element: int, value: float) -> Spike:
        return Spike(param.name, element, value * _first_copy(param, least))

    three = spike(first, 0, 3)
    probes = {
        "three": [three],
        "six": [spike(first, 0, 6)],
        "three_again": [three],
        "minus_three": [spike(first, 0, -3)],
        "nothing": [],
    }
    if least == 2:
        probes["two_elements"] = [three, spike(first, 1, 4)]
    if second := next((param for param in usable if param.group == first.group), None):
        probes |= {"two_tensors": [three, spike(second, 0, 4)], "other_tensor": [spike(second, 0, 4)]}
    answers = call.probe(list(probes.values()))
    return _Answers(**{name: float(norms[0]) for name, norms in zip(probes, answers, strict=True)})


def _interpret(answers: _Answers, p: float) -> tuple[CauseKind, ev.NormEvidence] | None:
    three, six, again, negative, nothing = answers[:5]
    if not all(map(math.isfinite, (three, six, again, negative))):
        return None
    if not math.isclose(three, again, rel_tol=_TOLERANCE):
        return CauseKind.STALE, ev.TwoAnswers(three, again)
    if three == six == negative == nothing and math.isclose(three, 3, rel_tol=_TOLERANCE):
        return CauseKind.STALE, ev.Constant(three, p)
    if three == six == negative != 0:
        return CauseKind.CONSTANT, ev.Constant(three, p)
    if three <= 0 or six <= 0 or nothing > three * _TOLERANCE:
        return None  # this parameter is not counted here, or other things are
    if not math.isclose(three, negative, rel_tol=_TOLERANCE):
        return CauseKind.SIGN, ev.TwoAnswers(three, negative)
    if abs(math.log2(six / three) - 1) > 4 * _TOLERANCE:
        return CauseKind.EXPONENT, ev.WrongRoot(p, six / three)
    pairs: dict[Literal["elements", "tensors"], float] = {"elements": 3 * answers.two_elements / three}
    # Two tensors that are counted differently could pass for another norm: 2 * 3 + 4 is twice 5.
    if math.isclose(answers.other_tensor / 4, three / 3, rel_tol=_TOLERANCE):
        pairs["tensors"] = 3 * answers.two_tensors / three
    for combines, got in pairs.items():
        fits = [q for q in (p, 1, 2, 3, math.inf) if math.isclose(got, _of_3_and_4(q), rel_tol=_TOLERANCE)]
        if fits and fits[0] != p:
            return CauseKind.EXPONENT, ev.WrongPower(p, fits[0], combines, got, _of_3_and_4(p))
    if nothing > 0:
        return CauseKind.EPSILON, ev.Offset(nothing)
    return None


def _of_3_and_4(p: float) -> float:
    return reference.norm(np.array([3.0, 4.0]), p)


def narrower_format(error: float, dtype: str) -> str | None:
    """Return the finest format, coarser than the gradients', in which a few roundings would give this error."""
    coarser = [name for name in ("fp32", "fp16", "bf16") if FORMATS[name].digits < FORMATS[dtype].digits]
    return next((name for name in coarser if error <= 4 * FORMATS[name].roundoff), None)


def imprecise(call: JudgedCall, probes_are_blurred: bool) -> Cause | None:
    """Return a cause if rounding accounts for the error. Every parameter must be known to be counted once."""
    error = call.verdict.checks[CheckName.NORM].error
    if error is None or not (narrow := narrower_format(error, call.expected.dtype)):
        return None
    norms = np.array(call.norms, dtype=float)
    is_short = any((round_to(norms, name) == norms).all() for name in ("fp16", "bf16"))
    if narrow != "fp32" and not (probes_are_blurred or is_short):
        return None  # an error of this size has many other causes
    return call.cause(CauseKind.PRECISION, CheckName.NORM, ev.RoundedNorm(error, 32 if narrow == "fp32" else 16))
