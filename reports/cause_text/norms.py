"""The sentences about the value that a clip returns or logs."""

import math

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.probing import Trigger
from clipcheck.core.text import by_value, name_ranks
from clipcheck.reports.cause_text.phrases import capitalised, no_known_cause, norm_name, number, trigger_name


def sentence(cause: Cause, evidence: ev.NormEvidence) -> str:
    """Return what is wrong with the norm."""
    match evidence:
        case ev.Norms(values):
            return f"Ranks round the norm differently, as when each adds in its own order: {by_value(values)}."
        case ev.Logged():
            return _logged(cause, evidence)
        case ev.NoNumber(returned):
            return f"It returns {returned} on {name_ranks(cause.ranks)}, instead of the norm."
        case ev.OtherValue(which, value, expected):
            what = "the coefficient" if which == "coefficient" else "the norm after clipping"
            return f"The clip is right, but it returns {what}: {number(value)} for {number(expected)}."
        case ev.Nonfinite():
            return _nonfinite(cause, evidence)
        case ev.TwoAnswers(first, second) if cause.kind is CauseKind.SIGN:
            return f"It takes no absolute value: +3 alone gives {number(first)}, and -3 {number(second)}."
        case ev.TwoAnswers(first, second):
            return f"It depends on earlier calls: one input gave {number(first)}, then {number(second)}."
        case ev.Constant() if cause.kind is CauseKind.STALE:
            return "It returns the norm of its first call again, whatever the gradients have become."
        case ev.Constant(value, p):
            why = ", as the 1/p root does for p = inf" if value == 1 and math.isinf(p) else ""
            return f"It returns {number(value)} whatever the gradients are{why}."
        case ev.WrongFormula(which, got, expected):
            what = "The root is never taken" if which == "no-root" else f"It takes the {which} of the tensors' norms"
            return f"{what}: it returns {number(got)}; expected {number(expected)}."
        case ev.OtherNormType(p, acts_as, got, expected):
            return (
                f"Asked for the {norm_name(p)} norm, it takes the {norm_name(acts_as)} norm: "
                f"{number(got)}; expected {number(expected)}."
            )
        case ev.WrongRoot(p, growth):
            return (
                f"It takes the wrong root for the {norm_name(p)} norm: doubling the gradients multiplies the result "
                f"by {growth:.4g}, so it returns a power {math.log2(growth):.3g} of a norm."
            )
        case ev.WrongPower(p, acts_as, combines, got, expected):
            what = "elements" if combines == "elements" else "the norms of tensors"
            return (
                f"Asked for the {norm_name(p)} norm, it combines {what} as {norm_name(acts_as)} does: "
                f"3 and 4 give {got:.4g}, not {expected:.4g}."
            )
        case ev.Offset(value):
            return f"An epsilon is added into the norm: zero gradients give {number(value)}."
        case ev.OnlyWith():
            return _only_with(cause, evidence)
        case ev.RoundedNorm(error, bits):
            return (
                f"Precision is lost: each parameter is counted once, but the norm of {cause.dtype} gradients is off "
                f"by {error:.1e}, as rounding to {'fp32' if bits == 32 else '16 bits'} would leave it."
            )


def _logged(cause: Cause, evidence: ev.Logged) -> str:
    lead = "the clip is right, but " if evidence.is_clip_right else ""
    expected = "the norm that it returns" if evidence.expected is None else repr(evidence.expected)
    if evidence.expected is not None and not evidence.is_clip_right:
        expected += ", which it returns"
    seen = f"{by_value(evidence.values)}; expected {expected}"
    if cause.kind is CauseKind.LOCAL_LOGGED:
        return capitalised(f"{lead}each rank logs a value that is not reduced: {seen}.")
    return no_known_cause(f"{lead}the logged norm is {seen}")


def _nonfinite(cause: Cause, evidence: ev.Nonfinite) -> str:
    what = "NaN" if evidence.is_nan else "infinity"
    if cause.parameters:
        what += f" in `{cause.parameters[0]}` on {name_ranks(evidence.holders)}"
    if cause.kind is CauseKind.NAN_LOST:
        return f"The {what} is lost: the norm is {by_value(evidence.norms, cause.ranks)}."
    if cause.kind is CauseKind.RAISES_UNEVENLY:
        return f"The {what} makes some ranks raise, but not {name_ranks(cause.ranks)}."
    return "The norm is non-finite, and error_if_nonfinite=True is ignored."


def _only_with(cause: Cause, evidence: ev.OnlyWith) -> str:
    if isinstance(evidence.seen, ev.Norms):
        seen = f"{by_value(evidence.seen.values)} for {number(evidence.seen.expected)}"
    else:
        seen = evidence.seen.message
    is_scale = evidence.trigger is Trigger.SCALE
    contrast = f"The same gradients {'at an ordinary scale' if is_scale else 'in fp32'} are right."
    match cause.kind:
        case CauseKind.OVERFLOW:
            return f"An intermediate value overflows: {seen}. {contrast}"
        case CauseKind.UNDERFLOW:
            return f"An intermediate value underflows: {seen}. {contrast}"
        case CauseKind.PRECISION:
            return f"Precision is lost in {cause.dtype}: {seen}. {contrast}"
        case CauseKind.REDUCE_OP:
            return f"It ignores the reduce op of {trigger_name(evidence)}: {seen}. With Partial(sum) it is right."
    return f"It is wrong only {'at' if is_scale else 'with'} {trigger_name(evidence)}: {seen}."
