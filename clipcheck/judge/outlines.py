"""What a comparison needs of one step. It is small, whatever the number of ranks."""

import dataclasses
import math
from dataclasses import dataclass

import numpy as np

from clipcheck.core.causes import Cause
from clipcheck.core.recording_format import Group, Passes
from clipcheck.core.remarks import Noted
from clipcheck.core.verdict import CheckName
from clipcheck.judge.clip_history import ClippedNorm, clipped_norm
from clipcheck.judge.joining.contributions import Contributions
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.snapshots import Wholes
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.judge.step_checks.counting import dropped_cause


@dataclass(frozen=True, eq=False)
class StepOutline:
    """One step of one job, by parameter."""

    model: JobModel
    number: int
    passes: list[Passes]
    weights: Wholes
    before: Wholes
    consumed: Wholes
    atol: np.ndarray
    """How large each gradient can be before the clip, if it is zero but for rounding."""
    has_clip: bool
    is_clip_wrong: bool
    apart: np.ndarray
    """The numbers of the parameters whose replicas differ before the clip."""
    copies_errors: np.ndarray
    """How far each parameter's replicas are apart there, as a share of their norm."""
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
    updated: Wholes
    """The weights that it ended with."""
    weight_roundoffs: np.ndarray
    groups: list[Group]
    """Each parameter's group in its optimizer."""
    reduced_inside: np.ndarray
    """Whether the optimizer itself reduces each gradient. Then its size is not known, and only the update shows it."""
    is_clip_unseen: bool
    """Whether the size of the gradients before the clip was only inferred."""
    gradient_slots: np.ndarray
    """The distinct pieces in which the gradients are held before the clip."""
    unexplained: np.ndarray
    """Whether each gradient holds something that is no contribution."""
    loss_terms: np.ndarray
    """The weight of each term of the loss, over all of one rank's microbatches. It is empty if they differ in terms."""
    dropped: Cause | None
    """The microbatches that its gradients lack, be that meant or not."""

    @property
    def name(self) -> str:
        """That of the job."""
        return self.model.recording.name

    @property
    def is_fused(self) -> np.ndarray:
        """Whether each parameter has moved without a gradient, as under an optimizer in the backward pass."""
        return self.updated.exists & ~self.consumed.exists & (self.updated.checksum != self.weights.checksum)

    @property
    def true_norm(self) -> float:
        """The L2 norm of the gradients before the clip."""
        return math.hypot(*self.before.norm)


def outline_of(checked: CheckedStep) -> StepOutline:
    """Return the outline of a step that was not skipped."""
    step, clippings = checked.step, checked.clippings
    before, consumed = step.before.wholes, step.consumed.wholes
    shows_norm = len(clippings) == 1 and clippings[0].shows_norm
    clipped = {int(number) for clipping in clippings for number in np.flatnonzero(clipping.members)}
    exact = consumed.exists & ~before.is_estimate & ~consumed.is_estimate
    sizes = [math.hypot(*wholes.norm[exact]) for wholes in (consumed, before)]
    main = step.weighing.main
    failed = set(checked.verdict.failed())
    bounds = [
        clipping.expected.bounds.element(clipping.expected.dtype) for clipping in clippings
    ]  # wide, if replicas differ
    return StepOutline(
        step.model,
        step.number,
        _without_discarded(checked),
        step.weights.wholes,
        before,
        consumed,
        step.atol,
        step.has_clip,
        bool(failed & {CheckName.COEFFICIENT, CheckName.GRADS}),
        step.replicas.params,
        step.replicas.worst_errors,
        frozenset(range(len(step.model.params))) - clipped,
        clippings[0].norms if shows_norm else [],
        clippings[0].logged if shows_norm else [],
        sizes[0] / sizes[1] if sizes[1] else 1.0,
        0.0 if step.replicas.params.size else max(bounds, default=0.0),
        clipped_norm(checked),
        step.stalled,
        step.updated.wholes,
        step.weights.roundoffs,
        step.groups,
        step.reduced_inside,
        step.unseen_coefficient is not None,
        np.flatnonzero(np.bincount(step.before.slot)),
        step.weighing.unexplained,
        _loss_terms(step.contributions),
        dropped_cause(step.contributions, main, ()) if main is not None and main.is_zero.any() else None,
    )


def _without_discarded(checked: CheckedStep) -> list[Passes]:
    """Return the passes without the data of a warm-up or a mock batch, which need not be the same in two runs."""
    discarded = [int(note.numbers[0]) for note in checked.notes if note.kind is Noted.DISCARDED and note.numbers]
    kept = []
    for passes in checked.step.passes:
        if discarded and len(passes.rows_by_backward) > (count := min(discarded)):
            rows, bags = passes.rows_by_backward[count - 1]
            passes = dataclasses.replace(
                passes,
                backwards=passes.backwards - count,
                rows=passes.rows[rows:],
                trimmed_rows=passes.trimmed_rows[rows:],
                bags=passes.bags[bags:],
                token_weights=passes.token_weights[len(passes.token_weights) * count // passes.backwards :],
            )
        kept.append(passes)
    return kept


def _loss_terms(given: Contributions) -> np.ndarray:
    by_pass = []
    for lines in given.passes[-1]:
        if weights := [weight for line in lines for weight in (*(term.total for term in line.losses), *line.means)]:
            by_pass.append(weights)
    return np.sum(by_pass, axis=0) if len(set(map(len, by_pass))) == 1 else np.zeros(0)
