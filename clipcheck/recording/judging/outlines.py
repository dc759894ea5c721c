"""What a comparison needs of one step. It is small, whatever the number of ranks."""

import math
from dataclasses import dataclass

import numpy as np

from clipcheck.core.verdict import CheckName
from clipcheck.recording.judging.acting import ClippedNorm, clipped_norm
from clipcheck.recording.judging.alone import JudgedStep
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.snapshots import Wholes
from clipcheck.recording.records import Passes


@dataclass(frozen=True, eq=False)
class Outline:
    """One step of one job, by parameter."""

    model: Model
    number: int
    passes: list[Passes]
    weights: Wholes
    before: Wholes
    consumed: Wholes
    floors: np.ndarray
    has_clip: bool
    is_clip_wrong: bool
    apart: np.ndarray
    """The numbers of the parameters whose copies differ before the clip."""
    unclipped: frozenset[int]
    """The numbers of those that were given to no clip."""
    norms: list[float | None]
    logged: list[float | None]
    """What each rank returned and logged. They are empty unless the step has one clip, which shows its norm."""
    coefficient: float
    """The factor on the whole gradient, as the optimizers got it."""
    clip_bound: float
    """How far rounding can take the clip's norm and coefficient."""
    clipped_norm: ClippedNorm | None
    stalled: frozenset[int]

    @property
    def true_norm(self) -> float:
        """The L2 norm of the gradients before the clip."""
        return math.hypot(*self.before.norm)


def outline_of(judged: JudgedStep) -> Outline:
    """Return the outline of a step that was not skipped."""
    step, clippings = judged.step, [each.clipping for each in judged.clippings]
    before, consumed = step.before.wholes, step.consumed.wholes
    shows_norm = len(clippings) == 1 and any(norm is not None for norm in clippings[0].norms)
    clipped = {int(number) for each in clippings for number in np.flatnonzero(each.members)}
    exact = consumed.exists & ~before.is_estimate & ~consumed.is_estimate
    sizes = [math.hypot(*each.norm[exact]) for each in (consumed, before)]
    failed = set(judged.verdict.failed())
    bounds = [each.expected.bounds.element(each.expected.dtype) for each in clippings]  # wide, if copies differ
    return Outline(
        step.model,
        step.number,
        step.passes,
        step.weights.wholes,
        before,
        consumed,
        step.floors,
        step.has_clip,
        bool(failed & {CheckName.COEFFICIENT, CheckName.GRADS}),
        judged.copies.params,
        frozenset(range(len(step.model.params))) - clipped,
        clippings[0].norms if shows_norm else [],
        clippings[0].logged if shows_norm else [],
        sizes[0] / sizes[1] if sizes[1] else 1.0,
        0.0 if judged.copies.params.size else max(bounds, default=0.0),
        clipped_norm(judged),
        step.stalled,
    )
