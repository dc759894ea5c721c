"""Finds what keeps a job's clip from being judged in full."""

import itertools
from collections.abc import Iterator

import numpy as np

from clipcheck.core.recording_format import NO_CLIP, Settings
from clipcheck.core.remarks import Reason, Why
from clipcheck.judge.clip_history import ClipHistory
from clipcheck.judge.step_checks import CheckedStep

_WIDEST_NORM_BOUND = 0.05


def not_acting(history: ClipHistory, settings: Settings) -> Reason | None:
    """Return a reason if no clip has changed a gradient, and the user has not said that there is none."""
    if history.has_acted or (settings.clip == NO_CLIP and not history.has_limit):
        return None
    if settings.named_clip and not history.is_seen:
        return Reason(Why.NAMED_CLIP_NOT_CALLED, quoted=settings.named_clip.rpartition(":")[2])
    return Reason(Why.CLIP_IDLE if history.has_limit else Why.NO_CLIP_ACTED)


def unread(history: ClipHistory, ranks: int) -> Reason | None:
    """Return a reason if a job has no reference, and its clip has acted on a limit that is not known.

    A norm that is always some factor too large, as when replicas are counted, looks just like a lower limit.
    """
    if not history.has_acted or None not in history.max_norms or history.clip_value:
        return None
    if history.limit is not None and (ranks == 1 or history.returns_norm or history.is_read):
        return None
    if history.is_read and len(history.clipped_norms) == 1:
        return None
    return without_limit(history) or Reason(Why.CLIP_UNREAD)


def without_limit(history: ClipHistory) -> Reason | None:
    """Return a reason if a hand-written clip leaves another norm in each step. A reference may share such a fault."""
    if None not in history.max_norms or history.returns_norm or len(history.clipped_norms) < 2 or history.limit:
        return None
    return Reason(Why.CLIP_WITHOUT_LIMIT, numbers=tuple(norm.values[2.0] for norm in history.clipped_norms[:2]))


def of_step(checked: CheckedStep, has_reference: bool) -> Iterator[Reason]:
    """Yield what one step's clips passed without being shown right."""
    for clipping in checked.clippings:
        if clipping.rounding == "worst":
            yield Reason(Why.NORM_IN_16_BITS)
        if clipping.estimated and clipping.expected.bounds.norm > _WIDEST_NORM_BOUND:
            yield Reason(Why.LARGE_PARTIAL_TERMS, names=clipping.estimated)
    if not has_reference and (doubtful := _unclipped_for_their_place(checked)):
        yield Reason(Why.UNCLIPPED_BY_PLACEMENT, names=doubtful)
    if not has_reference and (apart := _clipped_apart_for_their_place(checked)):
        yield Reason(Why.CLIPPED_APART_BY_PLACEMENT, names=apart)


def _clipped_apart_for_their_place(checked: CheckedStep) -> tuple[str, ...]:
    """Return the parameters of a clip that shares an optimizer with another, and none of that one's placements."""
    step = checked.step
    for one, other in itertools.combinations(checked.clippings, 2):
        updates, placements = [], []
        for members in (one.members, other.members):
            updates.append(set(step.consumed.update[members[step.consumed.param]].tolist()))
            placements.append({str(step.model.params[number].placement) for number in np.flatnonzero(members)})
        if updates[0] & updates[1] and not placements[0] & placements[1]:
            return step.model.names(min(one.members, other.members, key=np.sum))
    return ()


def _unclipped_for_their_place(checked: CheckedStep) -> tuple[str, ...]:
    """Return the parameters that may have been left out of the clip by mistake.

    One that every rank holds whole, or as it holds the clipped ones, can only be left out on purpose.
    """
    step = checked.step
    if not checked.unclipped.any():
        return ()
    params, ranks = step.model.params, len(step.model.ranks)
    usual = {
        str(params[number].placement) for number in np.flatnonzero(step.consumed.wholes.exists & ~checked.unclipped)
    }
    doubtful = []
    for number in np.flatnonzero(checked.unclipped):
        param = params[number]
        holders = {rank for part in param.parts for tensor in part.tensors for rank in tensor.ranks}
        is_usual = param.piece.size == param.size or str(param.placement) in usual
        if len(holders) < ranks or not param.is_placed or not is_usual:
            doubtful.append(param.name)
    return tuple(doubtful)
