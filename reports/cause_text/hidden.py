"""The sentences about a clip that was seen only through the update."""

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause
from clipcheck.reports.cause_text.phrases import axis_product, listed, number, some
from clipcheck.reports.cause_text.steps import multiple, what_matches

_MOST_NORMS = 4


def sentence(cause: Cause, evidence: ev.HiddenEvidence) -> str:
    """Return what the updates under a high and a low threshold showed."""
    match evidence:
        case ev.ClippedApart():
            return _clipped_apart(cause, evidence)
        case ev.ClipsByNorm(used, expected):
            return (
                f"The gradients are right, but the norm that is returned, and clips them, is {number(used / expected)} "
                f"times theirs: {number(used)} for {number(expected)}."
            )
        case ev.ClipsAsIf(used, expected, returns_right_norm):
            right = "The gradients and the returned norm are" if returns_right_norm else "The gradients are"
            return (
                f"{right} right, but it scales as if the norm were {number(used)}, not {number(expected)}, "
                f"or max_norm {number(expected / used)} times what it is."
            )
        case ev.ClipsEachMicrobatch():
            return (
                "It clips before the last microbatch has been added, so microbatches are scaled by different factors."
            )
        case ev.ReturnedMultiple(matches):
            text = (
                f"The gradients and the clip are right, but the returned norm is {multiple(cause)} times the true one."
            )
            return text + what_matches(cause, matches)


def _clipped_apart(cause: Cause, evidence: ev.ClippedApart) -> str:
    norms, true = listed([f"{norm:.4f}" for norm in evidence.norms], _MOST_NORMS), f"{evidence.expected:.4f}"
    if evidence.pieces == "ranks":
        over = axis_product(cause.axes) or "the ranks"
        return (
            f"The norm is never reduced over {over}: each rank clips its own piece of the gradients by that piece's "
            f"norm. The ranks' norms are {norms}, and the true one is {true}."
        )
    if evidence.pieces == "parameters":
        return f"Each parameter is clipped by its own norm, not by the whole one, {true}."
    if cause.parameters:
        return f"It leaves {some(cause.parameters)} out of the clip. The rest is clipped by {norms}; expected {true}."
    return f"Groups of parameters are each clipped by their own norm: {norms}, where the whole one is {true}."
