"""Is it the right formula at all? Probes with one or two non-zero elements, which no mesh can confuse."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.floats import FORMATS, round_to
from clipcheck.diagnosis.evidence import Cause, Evidence, Lab, Member, Spike, number
from clipcheck.judge.norms import by_value

TOLERANCE = 0.01  # wide, so that a norm held in 16 bits is not taken for another formula


def norm_name(p: float) -> str:
    return "inf" if math.isinf(p) else f"L{p:g}"


def _first_copy(member: Member) -> np.ndarray:
    """1 on the ranks that hold the first shard, or its first Partial part."""
    index = tuple(0 if role in ("split", "partial") else slice(None) for role in member.roles.values())
    chosen = np.zeros(member.sizes.size)
    chosen[member.ranks[index]] = 1
    return chosen * (member.sizes > 1)


def explain(evidence: Evidence) -> Cause | None:
    lab = evidence.lab
    if lab is None:
        return None
    usable = [member for member in lab.members if _first_copy(member)[0]]
    if not usable:
        return None
    cause = lab.remember("formula", functools.partial(_measure, lab, usable, evidence.p))
    if cause and cause.kind == "constant":  # only if the failing call gave that constant too
        agrees = all(reading.norm == float(cause.detail) for reading in evidence.call.readings)
        return cause._replace(detail="") if agrees else None
    if cause and cause.kind == "epsilon":  # only if it is large enough to matter here
        errors = [abs((r.norm or 0) - evidence.call.expected.norm) for r in evidence.call.readings]
        return cause._replace(detail="") if max(errors) <= 1.01 * float(cause.detail) else None
    return cause


def _measure(lab: Lab, usable: Sequence[Member], p: float) -> Cause | None:
    first = usable[0]
    second = next((member for member in usable[1:] if member.group == first.group), None)

    def at(member: Member, element: int, value: float) -> Spike:
        return Spike(member.name, element, value * _first_copy(member))

    three = at(first, 0, 3)
    probes = [[three], [at(first, 0, 6)], [three], [at(first, 0, -3)], [], [three, at(first, 1, 4)]]
    probes += [[three, at(second, 0, 4)]] if second else []
    one, doubled, again, negative, nothing, *pairs = (float(norms[0]) for norms in lab.probe(probes))
    if not all(map(math.isfinite, (one, doubled, again, negative))):
        return None
    if not math.isclose(one, again, rel_tol=TOLERANCE):
        return Cause("stale", f"It depends on earlier calls: one input gave {number(one)}, then {number(again)}.")
    if one == doubled == negative == nothing and math.isclose(one, 3, rel_tol=TOLERANCE):
        return Cause("stale", "It returns the norm of its first call again, whatever the gradients have become.")
    if one == doubled == negative != 0:
        why = ", as the 1/p root does for p = inf" if one == 1 and math.isinf(p) else ""
        return Cause("constant", f"It returns {number(one)} whatever the gradients are{why}.", repr(one))
    if one <= 0 or doubled <= 0 or nothing > one * TOLERANCE:
        return None  # this parameter is not counted here, or other things are
    if not math.isclose(one, negative, rel_tol=TOLERANCE):
        return Cause("sign", f"It takes no absolute value: +3 alone gives {number(one)}, and -3 {number(negative)}.")
    degree = math.log2(doubled / one)
    if abs(degree - 1) > 4 * TOLERANCE:
        text = f"It takes the wrong root for the {norm_name(p)} norm: doubling the gradients multiplies the result by"
        return Cause("exponent", f"{text} {doubled / one:.4g}, so it returns a power {degree:.3g} of a norm.")
    for pair, where in zip(pairs, ("elements", "the norms of tensors"), strict=False):
        fits = [q for q in (p, 1, 2, 3, math.inf) if math.isclose(pair / one, _pair(q) / 3, rel_tol=TOLERANCE)]
        if fits and fits[0] != p:
            text = f"Asked for the {norm_name(p)} norm, it combines {where} as {norm_name(fits[0])} does"
            return Cause("exponent", f"{text}: 3 and 4 give {3 * pair / one:.4g}, not {_pair(p):.4g}.")
    if nothing > 0:
        return Cause(
            "epsilon", f"An epsilon is added into the norm: zero gradients give {number(nothing)}.", repr(nothing)
        )
    return None


def _pair(q: float) -> float:
    return 4.0 if math.isinf(q) else (3**q + 4**q) ** (1 / q)


def _cured_by(evidence: Evidence, trigger: str, check: str) -> bool:
    twins = evidence.lab.twins if evidence.lab else ()
    return any(twin.trigger == trigger and check not in twin.failed() for twin in twins)


def carried_over(evidence: Evidence, check: str = "norm") -> Cause | None:
    if not _cured_by(evidence, "history", check):
        return None
    text = "State is carried over between calls: these gradients are handled rightly by a new instance, but after"
    return Cause("stale", f"{text} another call, {evidence.checks[check].message}.")


def triggered(evidence: Evidence, check: str = "norm") -> Cause | None:
    """The same call is right once one thing about it is made ordinary."""
    due = evidence.call.expected
    norms = [reading.norm or 0.0 for reading in evidence.call.readings]
    seen = f"{by_value(norms)} for {number(due.norm)}" if check == "norm" else evidence.checks[check].message
    for twin in evidence.lab.twins if evidence.lab else ():
        if twin.trigger in ("history", "threshold") or check in twin.failed():
            continue
        if twin.trigger not in ("scale", "dtype"):
            return Cause("trigger", f"It is wrong only with {twin.trigger}: {seen}.", twin.trigger)
        other = "at an ordinary scale" if twin.trigger == "scale" else "in fp32"
        if check == "norm" and not all(map(math.isfinite, norms)):
            return Cause("overflow", f"An intermediate value overflows: {seen}. The same gradients {other} are right.")
        if twin.trigger == "dtype":
            return Cause(
                "precision", f"Precision is lost in {due.dtype}: {seen}. The same gradients {other} are right."
            )
        is_subnormal = due.dtype == "fp16" and max(norms) < 2 * due.norm  # such squares can also round up
        if check == "norm" and due.norm < 1 and (max(norms) < due.norm or is_subnormal):
            return Cause(
                "underflow", f"An intermediate value underflows: {seen}. The same gradients {other} are right."
            )
        if narrower_format(evidence.checks[check].error or math.inf, due.dtype):
            continue  # the twin may pass only because a 16-bit gradient widens its bound
        return Cause("trigger", f"It is wrong only at this scale of gradients: {seen}.", "scale")
    return None


def narrower_format(error: float, dtype: str) -> str | None:
    """The finest format, coarser than the gradients', in which a few roundings would give this error."""
    coarser = [name for name in ("fp32", "fp16", "bf16") if FORMATS[name].digits < FORMATS[dtype].digits]
    return next((name for name in coarser if error <= 4 * FORMATS[name].roundoff), None)


def imprecise(evidence: Evidence, probes_are_blurred: bool) -> Cause | None:
    """Call only when every parameter is known to be counted once."""
    error, dtype = evidence.checks["norm"].error, evidence.call.expected.dtype
    if error is None or not (narrow := narrower_format(error, dtype)):
        return None
    norms = np.array([reading.norm for reading in evidence.call.readings], dtype=float)
    is_short = any((round_to(norms, name) == norms).all() for name in ("fp16", "bf16"))
    if narrow != "fp32" and not (probes_are_blurred or is_short):
        return None  # an error of this size has many other causes
    width = "fp32" if narrow == "fp32" else "16 bits"
    text = f"Precision is lost: each parameter is counted once, but the norm of {dtype} gradients is off by"
    return Cause("precision", f"{text} {error:.1e}, as rounding to {width} would leave it.")
