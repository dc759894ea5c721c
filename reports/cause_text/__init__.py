"""Puts causes into words. Every sentence of a diagnosis is written in this package."""

import re
import textwrap

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.layouts import ONE_RANK
from clipcheck.core.observation import EARLIER_NORM
from clipcheck.core.probing import Trigger
from clipcheck.core.verdict import CheckName
from clipcheck.reports.cause_text import counting, hidden, norms, passes, ranks, scaling, steps
from clipcheck.reports.cause_text.phrases import (
    axis_name,
    capitalised,
    no_known_cause,
    number,
    some,
    trigger_name,
    with_few_digits,
)
from clipcheck.reports.cause_text.titles import TITLES

__all__ = ["TITLES", "detail", "sentence", "title"]

_LEADS = {
    Basis.ONE_RANK: f"This layout is right, and {ONE_RANK} is not.",
    Basis.PLANTED: "On planted gradients:",
    Basis.ORDINARY_THRESHOLD: "It fails at an ordinary threshold too.",
    Basis.ORDINARY_SCALE: "It fails at an ordinary scale too.",
    Basis.ORDINARY_DTYPE: "It fails in fp32 too, where the bound is tighter.",
    Basis.ORDINARY_NORM: "It fails with the L2 norm too.",
    Basis.RETURNED_NORM: "The scaling does not follow the norm that it returns.",
    Basis.NO_NORM: "It does not clip.",
    Basis.OWN_NORMS: "Each rank clips by the norm of its own shard or stage. In the norm,",
    Basis.UPDATE: "The gradients are right, and the norm that clips them is not:",
    Basis.REFERENCE: "The fault is the reference's.",
}
_QUOTED_WORDS, _LONGEST_ERROR = 9, 200
_END_OF_GIST = re.compile(r"[.!?](?:\s|$)|\n|,? (?:but )?got\b")
_ARGUMENTS = re.compile(r"\[.*?\]")
_PASSING = re.compile(r"\b0x[0-9a-fA-F]+|\S*(/te?mp/|/pytest-of-|/var/folders/)\S*")
"""Addresses and temporary paths, which change from run to run."""
_FIGURES = re.compile(r"\d[\d.e+-]*|\[.*?\]|\(.*?\)")


def sentence(cause: Cause) -> str:
    """Return one or a few sentences that say what is wrong, and what shows it."""
    words = [*(_LEADS[basis] for basis in cause.bases), _body(cause)]
    if isinstance(cause.evidence, ev.Counting) and (only_with := _only_with(cause)):
        words.append(f"This happens only {only_with}.")
    if cause.simpler_case:
        words.append(f"This was measured on `{cause.simpler_case.id}`, a simpler case that fails too.")
    return with_few_digits(" ".join(words))


def detail(cause: Cause) -> str:
    """Return what tells apart findings of one kind, such as two different exceptions. It is often empty.

    Known failures and `diff` match on it, so it must be the same from run to run and from seed to seed.
    """
    match cause.kind, cause.evidence:
        case _, ev.Counting() if only_with := _only_with(cause):
            return only_with
        case CauseKind.TRIGGER, ev.OnlyWith(trigger=Trigger.SCALE):
            return "scale"
        case CauseKind.TRIGGER | CauseKind.REDUCE_OP, ev.OnlyWith() as evidence:
            return trigger_name(evidence)
        case CauseKind.RAISES, ev.Endings(culprit=culprit):
            return " ".join(_FIGURES.sub("", _PASSING.sub("", culprit.detail)).split()[:_QUOTED_WORDS])
        case _, ev.Endings(culprit=culprit):
            return _PASSING.sub("", culprit.detail)
        case _, ev.Refused(what=what):
            return ranks.REFUSALS[what]
        case CauseKind.PRECISION, ev.RoundedNorm() | ev.OnlyWith(seen=ev.Norms()):
            return "norm"
        case CauseKind.PRECISION, ev.Scaling():
            return "coefficient"
        case CauseKind.PRECISION, ev.RoundedElements() | ev.OnlyWith():
            return "gradients"
        case CauseKind.PRECISION, ev.KeptIn16Bits(what=what):
            return "clip" if what == "clip" else f"sum over {what}"
        case CauseKind.SIDE_EFFECT, ev.Quoted(message=message) if EARLIER_NORM in message:
            return "returned norm"
        case CauseKind.SIDE_EFFECT, ev.Quoted(check):
            return "weights" if check is CheckName.UNTOUCHED else "gradient"
        case CauseKind.THRESHOLD, ev.Threshold(how="uncapped"):
            return "not capped"
        case CauseKind.STALE, ev.NotCleared():
            return "gradients not cleared"
    return passes.DETAILS.get(type(cause.evidence), "")


def _only_with(cause: Cause) -> str:
    """Return words for the one kind of input on which a parameter is miscounted, if there is one."""
    if cause.related is None or not isinstance(cause.related.evidence, ev.OnlyWith):
        return ""
    if cause.related.evidence.trigger is Trigger.DTYPE:
        return "in 16 bits"
    return f"with {trigger_name(cause.related.evidence)}"


def title(kind: str, detail: str, exception: str = "") -> str:
    """Return the heading for a kind of cause and its detail. The kind may be one that a later version added.

    The detail of an error has only its first words, so give the whole `exception` where it is known.
    """
    words = TITLES.get(kind, kind)
    if kind == CauseKind.RAISES and exception:
        return f"{words} {textwrap.shorten(_gist(exception), _LONGEST_ERROR, placeholder=' ...')}"
    if kind == CauseKind.RAISES and detail:
        return f"{words} {detail} ..." if len(detail.split()) == _QUOTED_WORDS else f"{words} {detail}"
    if kind == CauseKind.CRASH and detail:
        return f"{words} with {detail.removeprefix('of ').removeprefix('with ')}"
    return f"{words} ({detail})" if detail else words


def _gist(exception: str) -> str:
    """Return an error's first sentence, without what differs from case to case."""
    first = _END_OF_GIST.split(exception, maxsplit=1)[0]
    return " ".join(_ARGUMENTS.sub("", _PASSING.sub("", first)).split()).rstrip(":,")


def _body(cause: Cause) -> str:
    evidence = cause.evidence
    if evidence is None:
        return _from_fields(cause)
    if isinstance(evidence, ev.Quoted):
        return _quoting(cause.kind, evidence)
    if isinstance(evidence, ev.NoAnswer):
        return no_known_cause(f"{evidence.message}. A probe gave no answer: {evidence.summary}")
    if isinstance(evidence, ev.Counting | ev.NotCounting):
        return counting.sentence(cause, evidence)
    if isinstance(evidence, ev.NormEvidence):
        return norms.sentence(cause, evidence)
    if isinstance(evidence, ev.ScalingEvidence):
        return scaling.sentence(cause, evidence)
    if isinstance(evidence, ev.StepEvidence):
        return steps.sentence(cause, evidence)
    if isinstance(evidence, ev.HiddenEvidence):
        return hidden.sentence(cause, evidence)
    if isinstance(evidence, ev.PassEvidence):
        return passes.sentence(cause, evidence)
    return ranks.sentence(cause, evidence)


def _quoting(kind: CauseKind, evidence: ev.Quoted) -> str:
    message = evidence.message
    match kind:
        case CauseKind.SIDE_EFFECT if EARLIER_NORM in message:
            return f"It returns a tensor that it goes on using, so a norm that the caller keeps is lost: {message}."
        case CauseKind.SIDE_EFFECT if evidence.check is CheckName.UNTOUCHED:
            return f"It writes outside the gradients: {message}."
        case CauseKind.SIDE_EFFECT:
            return f"It does more than scale: {message}."
        case CauseKind.UNREPEATABLE:
            return f"The result is right each time, but {message}."
        case CauseKind.RANK_ROUNDING:
            return f"Ranks round the scaling differently: {message}."
        case CauseKind.NOT_SCALED:
            return f"It clips only after the optimizer's step: {message}."
        case CauseKind.WEIGHTS_DIFFER:
            return f"Ranks start from different weights: {message}."
        case CauseKind.DROPOUT_DIFFERS:
            return f"Ranks that share a batch draw different dropout masks: {message}. With dropout off they are equal."
        case CauseKind.NEVER_SUMMED:
            return f"A gradient is never summed over the ranks: {message}."
        case CauseKind.OVERFLOW_DISAGREEMENT:
            return f"Ranks disagree on an overflow: {message}."
        case CauseKind.NONFINITE_STEP:
            return f"{capitalised(message)}."
        case CauseKind.UNEVEN:
            return f"Elements of one gradient are scaled by different factors: {message}."
        case CauseKind.STALE:
            return (
                "State is carried over between calls: these gradients are handled rightly by a new instance, "
                f"but after another call, {message}."
            )
    return no_known_cause(message)


def _from_fields(cause: Cause) -> str:
    names = some(cause.parameters)
    match cause.kind:
        case CauseKind.NOT_BITWISE:
            return "Rounding explains the difference, and --bitwise allows none."
        case CauseKind.UNEXPLAINED if cause.exception:
            return f"The search for a cause raised {cause.exception}, which is a bug in clipcheck. The verdict stands."
        case CauseKind.MISMATCHED_COLLECTIVE:
            return "Ranks passed tensors of different sizes or dtypes to one collective, which makes gloo abort."
        case CauseKind.SET_ORDER:
            text = (
                "It passes on ranks that share one hash seed and one address space, which those of a real job do not. "
                "So an order differs between ranks, as when collectives are issued while walking a set, or in the "
                "order of `id()`."
            )
            return f"{text} {sentence(cause.related)}" if cause.related else text
        case CauseKind.NEVER_SUMMED if cause.axes:
            return (
                f"The gradients of {names} are never summed over {axis_name(cause.axes[0])}: "
                "its ranks hold different values for the same elements."
            )
        case CauseKind.NEVER_SUMMED if names:
            return f"The gradients of {names} are never summed: it is held twice on one rank, as if no longer tied."
        case CauseKind.SHARDS_MIXED if names:
            return (
                f"Different shards of {names} are added to each other, as if they were copies of one tensor, "
                "so that all end up equal. Experts do that when they are reduced with the dense parameters."
            )
        case CauseKind.STRAY_GRADIENT if names:
            return (
                f"There are gradients for {names}, but none on one device: "
                "frozen or unused parameters are being trained, and count in the norm."
            )
        case CauseKind.LOST_GRADIENT if names:
            return f"No rank has a gradient for {names}, though one device has."
        case CauseKind.REDUCTION_OVERFLOW if names:
            return (
                f"The gradients of {names} overflow before the clip, though one device's are finite: "
                "they are summed before they are divided."
            )
        case CauseKind.CLIPPED_EARLY:
            return "Each rank clips its own gradients, and they are averaged only afterwards."
        case CauseKind.CLIPPED_BEFORE_UNSCALE:
            return (
                "It clips before unscaling: max_norm is applied to gradients that still carry the loss scale, "
                "so the step is too small."
            )
        case CauseKind.UNSCALED_TWICE:
            return (
                "It divides the gradients by the loss scale without telling the scaler, whose step will divide them "
                "again."
            )
        case CauseKind.SCALED_NORM:
            return "It returns the norm of gradients that still carry the loss scale."
        case CauseKind.UPDATE_FACTOR if cause.factor == 0:
            return "A step whose gradients are finite changes no weight."
        case CauseKind.UPDATE_FACTOR if cause.factor is not None:
            return f"The update points the right way, but is {number(cause.factor)} times what one device makes."
    return f"{TITLES[cause.kind]}."
