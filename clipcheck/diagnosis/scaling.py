"""The norm is right. What was done with it? The factor applied to each piece is already on record."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from clipcheck.core import reference
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.records import Piece
from clipcheck.core.text import name_ranks
from clipcheck.diagnosis import formula
from clipcheck.diagnosis.evidence import Cause, Evidence, number, power, some, unexplained

Factors = Sequence[tuple[Piece, float]]


def explain(evidence: Evidence) -> Cause:
    call, checks = evidence.call, evidence.checks
    if any(reading.touched for reading in call.readings):
        return Cause("side-effect", f"It writes outside the gradients: {checks['untouched'].message}.")
    if any(reading.flaws for reading in call.readings):
        return Cause("side-effect", f"It does more than scale: {checks['grads'].message}.")
    check = next(name for name in ("grads", "coefficient", "untouched", "replicas_agree") if name in evidence.failed)
    if cause := formula.carried_over(evidence, check):
        return cause
    if check == "replicas_agree":
        idle = [piece for piece in call.pieces if piece.before.any() and (piece.after == piece.before).all()]
        if idle and "ranks_agree" not in evidence.failed:
            where = f"`{idle[0].param}` on {name_ranks(idle[0].ranks)}"
            return Cause("uneven", f"It leaves {where} unscaled, and scales others: {checks[check].message}.")
        return Cause("rank-rounding", f"Ranks round the scaling differently: {checks[check].message}.")
    pieces = [piece for piece in call.pieces if piece.before.any()]
    if not all(np.isfinite(piece.after).all() for piece in call.pieces):
        text = f"with a norm of {number(call.expected.norm)} and max_norm={call.expected.max_norm}"
        return Cause("nonfinite-scaling", f"Finite gradients become NaN or inf {text}.")
    if not pieces:
        return unexplained(checks[check].message)
    factors = [(piece, float(piece.after @ piece.before / (piece.before @ piece.before))) for piece in pieces]
    error, dtype = checks["grads"].error or 0.0, call.expected.dtype
    slack = max(call.expected.bounds.element(piece.dtype) for piece in pieces)

    def is_scaled(piece: Piece, factor: float) -> bool:
        return bool(np.allclose(piece.after, factor * piece.before, rtol=slack, atol=_noise(piece, factor)))

    _, main = max(factors, key=lambda each: power(each[0].after, math.inf))  # the least blurred by subnormals
    if all(is_scaled(piece, main) for piece in pieces):
        seen = f"every gradient is scaled by {number(main)}, where {number(call.expected.coefficient)} is due"
        return _one_factor(evidence, check, main, slack) or _ordinary_cause(evidence) or unexplained(seen)
    if all(is_scaled(piece, factor) for piece, factor in factors):
        return _many_factors(evidence, factors, slack)
    if error and formula.narrower_format(error, dtype) and all((p.after != p.before).any() for p in pieces):
        return Cause(
            "precision", f"Precision is lost in scaling: {dtype} gradients come back off by up to {error:.1e}."
        )
    return formula.triggered(evidence, check) or Cause(
        "uneven", f"Elements of one gradient are scaled by different factors: {checks[check].message}."
    )


def _ordinary_cause(evidence: Evidence) -> Cause | None:
    """An extreme threshold or scale can hide how the factor arose. If the ordinary call fails too, it tells."""
    for twin in evidence.lab.twins if evidence.lab else ():
        if twin.trigger in ("threshold", "scale") and twin.cause and "grads" in twin.failed():
            cause = twin.cause()
            return cause._replace(sentence=f"It fails at an ordinary {twin.trigger} too. {cause.sentence}")
    return None


def _noise(piece: Piece, factor: float) -> float:
    parts = 0.0 if piece.magnitude is None else piece.parts * FORMATS[piece.dtype].roundoff * piece.magnitude.max()
    return 2.0 ** FORMATS[piece.dtype].lowest_exponent + abs(factor) * parts


def _one_factor(evidence: Evidence, check: str, factor: float, slack: float) -> Cause | None:
    due = evidence.call.expected
    n, limit, c = due.norm, due.max_norm, due.coefficient
    setting = f"a norm of {number(n)} and max_norm={limit if limit is None else number(limit)}"
    order = evidence.p if math.isfinite(evidence.p) else 1
    twins = evidence.lab.twins if evidence.lab else ()
    ordinary = {twin.trigger: twin for twin in twins if twin.trigger in ("threshold", "scale")}

    def cured_by(trigger: str) -> bool:
        return trigger in ordinary and "grads" not in ordinary[trigger].failed()

    def is_(value: float) -> bool:
        return math.isclose(factor, value, rel_tol=slack)

    if limit is not None and c == 1 and factor > 1 and is_(limit / (n + due.eps)):
        return Cause(
            "threshold", f"The coefficient is not capped at 1: with {setting}, it scales up by {number(factor)}."
        )
    eps = limit / factor - n if limit and factor > 0 else math.nan  # the epsilon that would give this factor
    if c < 1 and n < 1e-3 and abs(eps - due.eps) > 0.05 * due.eps and cured_by("scale"):
        return _other_epsilon(0 if abs(eps) < due.eps / 100 else eps, due.eps, f"At {setting} it")
    if factor == 1 and not cured_by("threshold"):
        if (cause := _ordinary_cause(evidence)) and cause.kind != "not-scaled":
            return cause
        cause = formula.triggered(evidence, check)
        when = f" This happens only with {cause.detail}." if cause and cause.kind == "trigger" else ""
        return Cause("not-scaled", f"The norm is right, but no gradient is scaled, with {setting}.{when}")
    if c < 1 and factor != 1 and is_(c * c):
        return Cause("scaled-twice", f"The coefficient {number(c)} is applied twice.")
    if math.isfinite(eps) and factor < 1 and due.eps:
        blur = 2 * slack * n
        nearest = 10.0 ** round(math.log10(eps)) if eps > blur else 0.0
        if blur < 1e-3 * due.eps and abs(eps - nearest) <= blur and nearest != due.eps:
            return _other_epsilon(nearest, due.eps)
        times = round((eps / due.eps) ** order) if 1 < eps / due.eps < 64 and blur < 1e-3 * due.eps else 1
        if times > 1 and abs(due.eps * times ** (1 / order) - eps) <= blur:
            return _other_epsilon(eps, due.eps)
    narrow = formula.narrower_format(abs(factor / c - 1), due.dtype) if c and factor != 1 else None
    # What was rounded is the factor itself, or the divisor that gives it.
    terms = [factor, *([n + eps, n + eps - due.eps] if narrow == "fp32" and math.isfinite(eps) else [])]
    formats = ("fp32",) if narrow == "fp32" else ("fp16", "bf16") if narrow else ()
    is_rounded = any(math.isclose(x, float(round_to(x, name)), rel_tol=slack) for x in terms for name in formats)
    if narrow == "fp32" and not is_rounded and 0 < eps < 64 * due.eps:
        return _other_epsilon(eps, due.eps)
    lacks_epsilon = limit and n and factor < 1 and is_(limit / n)
    if is_rounded and lacks_epsilon:
        return unexplained(f"the coefficient is {factor!r} for {c!r}, as rounding it or omitting epsilon would give")
    if is_rounded:
        return Cause("precision", f"The coefficient loses precision: it is {factor!r}, where {c!r} is due.")
    if lacks_epsilon:
        return _other_epsilon(0, due.eps)
    if cured_by("threshold"):
        return Cause(
            "threshold",
            f"With {setting}, it scales by {number(factor)}, not {number(c)}. An ordinary max_norm is right.",
        )
    if cause := formula.triggered(evidence, check):
        return cause
    if limit and 0 < factor < 1:
        if abs(eps) < 2e-2 * min(n, 1) and _is_round(eps):
            return _other_epsilon(float(f"{eps:.1g}"), due.eps)
        text = f"as if max_norm were {number(factor * (n + due.eps))}, not {number(limit)}"
        return Cause("threshold", f"The norm is right, but every gradient is scaled by {number(factor)}: {text}.")
    return None


def _other_epsilon(seen: float, declared: float, subject: str = "It") -> Cause:
    text = f"{subject} acts as if epsilon were {seen:.2g}, not {declared:g}. If that is meant, declare `eps`."
    return Cause("epsilon", text)


def _is_round(eps: float) -> bool:
    """An epsilon is a power of ten."""
    return eps > 0 and abs(math.log10(eps) - round(math.log10(eps))) < 0.03


def _many_factors(evidence: Evidence, factors: Factors, slack: float) -> Cause:
    due, p = evidence.call.expected, evidence.p
    wrong = [(piece, factor) for piece, factor in factors if not math.isclose(factor, due.coefficient, rel_tol=slack)]
    wrong = wrong or list(factors)
    names = list(dict.fromkeys(piece.param for piece, _ in wrong))
    ranks = {rank for piece, _ in wrong for rank in piece.ranks}
    whole_ranks = len(wrong) == sum(bool(ranks & set(piece.ranks)) for piece, _ in factors)
    where = f"the gradients on {name_ranks(ranks)}" if whole_ranks and len(wrong) < len(factors) else some(names)
    where += f" on {name_ranks(ranks)}" if not whole_ranks and len(ranks) < len(evidence.call.readings) else ""
    if all(factor == 1 for _, factor in wrong) and len(wrong) < len(factors):
        return Cause("uneven", f"It leaves {where} unscaled, and scales the rest rightly.")

    def fits(key_of: Mapping[int, object]) -> bool:
        """Whether each piece is clipped by the norm of the pieces that share its key."""
        shares: dict[object, dict[object, float]] = {}
        for i, (piece, _) in enumerate(factors):
            shares.setdefault(key_of[i], {})[piece.param, piece.copy] = (
                piece.whole.power if piece.whole else power(piece.before, p)
            )
        norms = {k: max(v.values()) if math.isinf(p) else sum(v.values()) ** (1 / p) for k, v in shares.items()}
        own = [reference.coefficient(norms[key_of[i]], due.max_norm, due.eps) for i in range(len(factors))]
        return bool(np.allclose(own, [factor for _, factor in factors], rtol=2 * slack, atol=0))

    if fits({i: piece.param for i, (piece, _) in enumerate(factors)}):
        return Cause("uneven", "Each parameter is clipped by its own norm, not by the one that is returned.")
    if fits({i: piece.ranks for i, (piece, _) in enumerate(factors)}):
        return Cause("uneven", "Each rank clips by the norm of its own shards, not by the one that it returns.")
    low, high = min(factor for _, factor in wrong), max(factor for _, factor in wrong)
    by = number(low) if math.isclose(low, high, rel_tol=slack) else f"{number(low)} to {number(high)}"
    return Cause("uneven", f"It scales unevenly: {where} by {by}, where {number(due.coefficient)} is due for all.")
