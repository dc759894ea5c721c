"""The sentences about what a clip did to the gradients."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.text import name_ranks
from clipcheck.reports.cause_text.phrases import capitalised, no_known_cause, number, some, trigger_name


def sentence(cause: Cause, evidence: ev.ScalingEvidence) -> str:
    """Return what is wrong with the scaling."""
    match evidence:
        case ev.Scaling():
            return _one_factor(cause, evidence)
        case ev.Threshold():
            return _threshold(cause, evidence)
        case ev.OtherEpsilon(seen, scaling, only_at_this_scale):
            subject = f"At {_setting(scaling)} it" if only_at_this_scale else "It"
            return (
                f"{subject} acts as if epsilon were {seen:.2g}, not {scaling.eps:g}. If that is meant, declare `eps`."
            )
        case ev.RoundedOrNoEpsilon(scaling):
            return no_known_cause(
                f"the coefficient is {scaling.applied!r} for {scaling.expected!r}, "
                "as rounding it or omitting epsilon would give"
            )
        case ev.RoundedElements(error):
            return f"Precision is lost in scaling: {cause.dtype} gradients come back off by up to {error:.1e}."
        case ev.IdleCopy(message):
            return f"It leaves {_where(cause, 'both')} unscaled, and scales others: {message}."
        case ev.OwnNorm(of):
            if of == "parameter":
                return "Each parameter is clipped by its own norm, not by the one that is returned."
            return "Each rank clips by the norm of its own shards, not by the one that it returns."
        case ev.Unscaled(extent):
            return f"It leaves {_where(cause, extent)} unscaled, and scales the rest rightly."
        case ev.ManyFactors(extent, lowest, highest, expected):
            by = number(lowest) if lowest == highest else f"{number(lowest)} to {number(highest)}"
            return f"It scales unevenly: {_where(cause, extent)} by {by}; expected {number(expected)} for all."


def _one_factor(cause: Cause, scaling: ev.Scaling) -> str:
    match cause.kind:
        case CauseKind.NONFINITE_SCALING:
            return (
                f"Finite gradients become NaN or inf with a norm of {number(scaling.norm)} "
                f"and max_norm={scaling.max_norm}."
            )
        case CauseKind.NOT_SCALED:
            text = _despite_the_norm(cause, f"no gradient is scaled, with {_setting(scaling)}.")
            if cause.related and isinstance(cause.related.evidence, ev.OnlyWith):
                text += f" This happens only with {trigger_name(cause.related.evidence)}."
            return text
        case CauseKind.SCALED_TWICE:
            return f"The coefficient {number(scaling.expected)} is applied twice."
        case CauseKind.PRECISION:
            return f"The coefficient loses precision: it is {scaling.applied!r}; expected {scaling.expected!r}."
    return no_known_cause(f"every gradient is scaled by {number(scaling.applied)}; expected {number(scaling.expected)}")


def _threshold(cause: Cause, evidence: ev.Threshold) -> str:
    scaling, applied = evidence.scaling, number(evidence.scaling.applied)
    if evidence.how == "uncapped":
        return f"The coefficient is not capped at 1: with {_setting(scaling)}, it scales up by {applied}."
    if evidence.how == "unusual":
        return (
            f"With {_setting(scaling)}, it scales by {applied}, not {number(scaling.expected)}. "
            "An ordinary max_norm is right."
        )
    implied = number(scaling.applied * (scaling.norm + scaling.eps))
    return _despite_the_norm(
        cause, f"every gradient is scaled by {applied}: as if max_norm were {implied}, not {_max_norm(scaling)}."
    )


def _despite_the_norm(cause: Cause, clause: str) -> str:
    if Basis.RETURNED_NORM in cause.bases or Basis.NO_NORM in cause.bases:
        return capitalised(clause)
    return f"The norm is right, but {clause}"


def _max_norm(scaling: ev.Scaling) -> str:
    return "None" if scaling.max_norm is None else number(scaling.max_norm)


def _setting(scaling: ev.Scaling) -> str:
    return f"a norm of {number(scaling.norm)} and max_norm={_max_norm(scaling)}"


def _where(cause: Cause, extent: ev.Extent) -> str:
    if extent == "ranks":
        return f"the gradients on {name_ranks(cause.ranks)}"
    if extent == "parameters":
        return some(cause.parameters)
    return f"{some(cause.parameters)} on {name_ranks(cause.ranks)}"
