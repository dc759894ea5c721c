"""The sentences about what one recorded run shows of its backward passes, its tokens and its updates."""

import math

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause
from clipcheck.core.text import name_ranks
from clipcheck.reports.cause_text.phrases import axis_product, microbatches_in_words, norm_name, number, some
from clipcheck.reports.cause_text.steps import multiple, what_matches

DETAILS: dict[type, str] = {
    ev.Rescaled: "rescaled again and again",
    ev.ShortWindow: "a short window",
    ev.ReplicasPart: "later in the run",
}
"""What tells these findings from the others of their kinds."""


def sentence(cause: Cause, evidence: ev.PassEvidence) -> str:
    """Return what is wrong."""
    gradients = f"The gradients of {some(cause.parameters)}" if cause.parameters else "The gradients"
    match evidence:
        case ev.RanksLeftOut():
            return f"{gradients} hold nothing from {name_ranks(cause.ranks)}, whose samples never train the model."
        case ev.Unreceived(microbatches, total):
            return (
                f"{gradients} never get {microbatches_in_words(microbatches, total)} from the other ranks: each rank "
                "adds only its own, as when the reduction comes before the last backward pass."
            )
        case ev.Rescaled(ratio, total):
            return (
                f"{gradients} are rescaled again and again: after each of the {total} microbatches, what has been "
                f"accumulated is multiplied by {ratio:.3g}. So the first counts {ratio ** (total - 1):.3g} times "
                "as much as the last."
            )
        case ev.OtherWeight(matches):
            return (
                f"{gradients} are {multiple(cause)} times what they should be: each microbatch counts that many times "
                f"as much in them as in the other parameters, and nothing in the graph makes up for it."
                f"{what_matches(cause, matches)}"
            )
        case ev.MeanOfMeans(lowest, highest):
            return (
                f"The loss is a mean of means over unequal microbatches, so tokens weigh from {lowest:.3g} to "
                f"{highest:.3g} times what they should."
            )
        case ev.ShortWindow(step, microbatches, full):
            return (
                f"Step {step} has {microbatches} of the usual {full} microbatches, and is still divided by {full}. So "
                f"its gradient is {microbatches / full:.3g} times the mean."
            )
        case ev.Transformed(norm):
            return (
                f"What the clip is given for {some(cause.parameters)} is not what the backward passes made. Its norm, "
                f"{norm:.4g}, stays when the gradients grow, as that of Muon's update does."
            )
        case ev.SumOverflows():
            return f"{gradients} overflow before the clip, though all that the backward passes gave them is finite."
        case ev.InputNotSummed(last_right, first_wrong):
            return (
                f"Going backwards, `{last_right}` is the last layer whose gradients are right, and `{first_wrong}` "
                f"the first that is wrong, with the layers before it. So the gradient of the input of `{last_right}`, "
                f"or of a layer beside it, is not summed over {axis_product(cause.axes) or 'the ranks that split it'}."
            )
        case ev.TermGrows(microbatches, in_reference):
            return (
                f"A part of the gradients of {some(cause.parameters)} grows with the number of microbatches. With "
                f"{microbatches}, one term of the loss weighs {multiple(cause)} times what it does in the reference, "
                f"with {in_reference}."
            )
        case ev.TransformedInParts():
            return (
                f"The job transforms its gradients, as Muon does, and they are wrong only in {some(cause.parameters)}, "
                "which is split between ranks. So that is transformed in parts, or before it is wholly reduced."
            )
        case ev.NormsAveraged(returned, expected):
            return (
                f"The norms of ranks that hold different parameters, such as {some(cause.parameters)}, are averaged. "
                f"That gives {number(returned)}, and the whole norm is {number(expected)}."
            )
        case ev.TokenlessPass(step):
            return (
                f"In step {step}, a microbatch on {name_ranks(cause.ranks)} has no valid token and gives NaN, as a "
                "mean over its own tokens would."
            )
        case ev.NotSkipped(step, is_declared):
            rule = "--policy says that it skips such steps" if is_declared else "under a loss scale it must skip them"
            return f"Step {step} applies gradients that are not finite, which ruins the weights, though {rule}."
        case ev.OtherCount(step, count, expected, has_reference):
            seen = f"After step {step}, its optimizer's count of steps is {count}"
            if has_reference:
                return (
                    f"{seen}, and the reference's is {expected}, as when a step on zeros has allocated the state. So "
                    f"Adam's bias correction gives the update {cause.factor or 0:.3g} times the length."
                )
            return f"{seen}, and not {expected}: a step that it skipped still counts in Adam's bias correction."
        case ev.ListedOnce():
            return (
                f"The clip is never given {some(cause.parameters)}, which had no gradient in the first step. It is "
                "given all that had, so its parameters were listed only then."
            )
        case ev.WrongUnscaling(step, applied, divided):
            return (
                f"In step {step}, the loss is scaled by {number(applied)}, and the gradients are divided by "
                f"{number(divided)}. So they are {multiple(cause)} times the mean."
            )
        case ev.ReplicasPart(equal_after, apart_after):
            since = f"are equal after step {equal_after}" if equal_after else "start equal"
            return (
                f"The copies of {some(cause.parameters)} {since}, and differ after step {apart_after}. "
                "In between, the ranks stopped summing their gradients, or updated them differently."
            )
        case ev.UntiedStages():
            return (
                f"The first and the last stage start from one weight, as {some(cause.parameters)}, and never add up "
                "its gradients. So the two are no longer tied after the first step."
            )
        case ev.ShardsMoveApart(spread):
            return (
                f"Inside the optimizer's step, the shards of {some(cause.parameters)} are scaled by factors that are "
                f"up to {spread:.3g} times apart, as when each rank clips by the norm of its own shards."
            )
        case ev.OtherTotal(ours, theirs, matches):
            return (
                f"Its gradient is {ours:.3g} times the mean over its tokens, and the reference's {theirs:.3g} times."
                f"{what_matches(cause, matches)}"
            )
        case ev.NormMultiple(ratio, max_norm):
            return (
                f"Its own clip divides by {ratio:.4g} times the true norm, on every rank. So it clips to "
                f"{max_norm / ratio:.4g}, and not to {max_norm:.4g}."
            )
        case ev.OtherThreshold(ours, theirs, p, other_p):
            return f"When the gradients are large, it {_clips(ours, p)}, and the reference {_clips(theirs, other_p)}."
        case ev.OtherUpdate(is_parallel):
            which = f" of {some(cause.parameters)}" if cause.parameters else ""
            direction = "" if is_parallel else " and points elsewhere,"
            return (
                f"The gradients are the reference's, but the update{which} has {cause.factor or 0:.3g} times its "
                f"length,{direction} at the same learning rate. So the optimizer sums, scales or clips them otherwise."
            )


def _clips(threshold: float, p: float) -> str:
    return (
        "does not clip them"
        if math.isinf(threshold)
        else f"clips their {norm_name(p)} norm to {number(float(f'{threshold:.4g}'))}"
    )
