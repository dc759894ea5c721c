"""Finds what keeps a job's clip from being judged in full."""

from collections.abc import Iterator

import numpy as np

from clipcheck.recording.judging.acting import ClipHistory
from clipcheck.recording.judging.alone import JudgedStep
from clipcheck.recording.records import NO_CLIP, Gap, Settings
from clipcheck.reports.cause_text.phrases import some

_WIDEST_NORM_BOUND = 0.05
_NAME_IT = "Name the function with --clip"
_MAKE_IT_ACT = "`clipcheck parity` makes it act, unless given --no-align. Or record more steps, or lower max_norm."

IN_16_BITS = Gap(
    "Its norm is further off than sums in 16 bits usually are, but no further than they can be.",
    "Take the norm in fp32, or run the job with fp32 gradients.",
)


def not_acting(history: ClipHistory, settings: Settings) -> Gap | None:
    """Return the gap, if no clip has changed a gradient and the user has not said that there is none."""
    if history.has_acted or (settings.clip == NO_CLIP and not history.has_limit):
        return None
    if settings.named_clip and not history.is_seen:
        reason = f"{settings.named_clip.rpartition(':')[2]}, which --clip names, was never called."
        return Gap(reason, "Name the function that the job does call, or give --clip none if it has no clip.")
    if history.has_limit:
        reason = "Its clip never acted, since the norm was never clearly above max_norm. So the scaling was not judged."
        return Gap(reason, _MAKE_IT_ACT)
    reason = "No clip changed the gradients, so it may have none, or one that did not act."
    return Gap(reason, f"If it has none, give --clip none. If it has one, {_MAKE_IT_ACT}")


def unread(history: ClipHistory, ranks: int) -> Gap | None:
    """Return the gap, if a job has no reference, and its clip has acted on a limit that is not known.

    A norm that is always some factor too large, as when copies are counted, looks just like a lower limit.
    """
    if not history.has_acted or None not in history.max_norms:
        return None
    if history.limit is not None and (ranks == 1 or history.returns_norm):
        return None
    reason = "Its clip could not be read: the norm that it takes, or its max_norm, is not known."
    return without_limit(history) or Gap(reason, f"{_NAME_IT}, or compare the job with one device.")


def without_limit(history: ClipHistory) -> Gap | None:
    """Return the gap, if a hand-written clip leaves another norm in each step. A reference may share such a fault."""
    if None not in history.max_norms or history.returns_norm or len(history.clipped_norms) < 2 or history.limit:
        return None
    norms = " and ".join(f"{each.values[2.0]:.4g}" for each in history.clipped_norms[:2])
    reason = f"Its clip could not be read, and leaves another norm in each step, such as {norms}."
    return Gap(reason, f"{_NAME_IT}, and have it return its norm.")


def of_step(judged: JudgedStep, has_reference: bool) -> Iterator[Gap]:
    """Yield what one step's clips passed without being shown right."""
    step = judged.step
    for each in judged.clippings:
        clipping, bound = each.clipping, each.call.expected.bounds.norm
        if clipping.rounding == "worst" and not each.verdict.failed():
            yield IN_16_BITS
        if (estimated := step.before.wholes.is_estimate & clipping.members).any() and bound > _WIDEST_NORM_BOUND:
            names = some(step.model.names(estimated))
            reason = f"The Partial terms of {names} are too large to keep, so its norm is not known."
            yield Gap(reason, "Redistribute those gradients before the clip, or try a smaller model.")
    if not has_reference and (doubtful := _unclipped_for_their_place(judged)):
        reason = (
            f"Its clip is not given {some(doubtful)}, which lie otherwise over the ranks than those that it is given."
        )
        yield Gap(reason, "Compare the job with one device, which shows whether that is meant.")


def _unclipped_for_their_place(judged: JudgedStep) -> list[str]:
    """A parameter that every rank holds whole, or as it holds the clipped ones, can only be left out on purpose."""
    step = judged.step
    if not judged.unclipped.any():
        return []
    params, ranks = step.model.params, len(step.model.ranks)
    usual = {
        str(params[number].placement) for number in np.flatnonzero(step.consumed.wholes.exists & ~judged.unclipped)
    }
    doubtful = []
    for number in np.flatnonzero(judged.unclipped):
        param = params[number]
        holders = {rank for part in param.parts for tensor in part.tensors for rank in tensor.ranks}
        is_usual = param.piece.size == param.size or str(param.placement) in usual
        if len(holders) < ranks or not param.is_placed or not is_usual:
            doubtful.append(param.name)
    return doubtful
