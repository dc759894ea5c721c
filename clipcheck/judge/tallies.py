"""What the checks over several steps need of each. Unlike an outline, it holds no sketch, so all are kept."""

import math
from dataclasses import dataclass

import numpy as np

from clipcheck.core.remarks import Noted
from clipcheck.core.verdict import CheckName
from clipcheck.judge.joining.by_hand import SUM_RTOL
from clipcheck.judge.outlines import StepOutline
from clipcheck.judge.step_checks import CheckedStep


@dataclass(frozen=True, eq=False)
class StepTally:
    """One step that made an update. Arrays have an entry for each parameter."""

    number: int
    rtol: float
    is_counted: bool
    """Whether every gradient was shown to hold each contribution once."""
    has_discarded: bool
    passes: int
    microbatches: int
    """How many of the backward passes have a loss, if any shows."""
    data_ranks: int
    total: float | None
    """The gradient as a multiple of that of the mean loss."""
    total_rtol: float
    tokens: int
    """How many tokens count the same, or 0 if that was not shown."""
    is_split: bool
    """Whether some rank computes only a part of the model."""
    has_gradient: np.ndarray
    norms: np.ndarray
    given_norms: np.ndarray
    """Those of the contributions."""
    unexplained: np.ndarray
    is_inexact: np.ndarray
    """Whether its replicas' gradients differ in any bit."""
    has_unequal_replicas: bool
    is_clipped: np.ndarray
    has_limit: bool
    """Whether a known clip was told a max_norm."""
    coefficient: float
    clip_rtol: float
    loss_scale: float
    ruins_weights: bool
    """Whether its update made a weight NaN or infinite."""
    is_idle: np.ndarray
    """Whether an optimizer holds it, and it has no gradient."""
    is_fused: np.ndarray
    is_frozen: np.ndarray
    """Whether it is in the model, and in no optimizer."""
    is_unclipped: np.ndarray
    """Whether it has a gradient that the step's clips are not given."""
    counts: np.ndarray
    """How many steps its optimizer's state has counted, or 0."""
    skipped_windows: int
    """How many steps' worth of passes it began with that were not finite, and made no update."""

    @property
    def norm(self) -> float:
        """The L2 norm of all the gradients before the clip."""
        return math.hypot(*self.norms)


def tally_of(checked: CheckedStep, outline: StepOutline) -> StepTally:
    """Return the tally of a step."""
    step, params = checked.step, np.arange(len(checked.step.model.params))
    given, weighing, tokens = step.contributions, step.weighing, step.tokens
    is_counted = CheckName.COUNTED_ONCE in checked.verdict.checks and not checked.reasons
    is_given = given.elements.any(1)
    limited = [clipping for clipping in checked.clippings if clipping.first_call.function and clipping.max_norm]
    is_after_overflow = step.usual_passes and given.overflows.any()
    return StepTally(
        number=step.number,
        rtol=step.precision.half_digits,
        is_counted=is_counted and CheckName.COUNTED_ONCE not in checked.verdict.failed(),
        has_discarded=any(note.kind is Noted.DISCARDED for note in checked.notes) and not given.overflows.any(),
        passes=given.microbatches,
        microbatches=tokens.microbatches or given.microbatches,
        data_ranks=given.data_ranks,
        total=tokens.total,
        total_rtol=tokens.rtol + float(np.median(weighing.factor_rtol[weighing.is_explained].tolist() or [0.0])),
        tokens=tokens.count if tokens.are_even else 0,
        is_split=bool((given.elements[is_given].max(1, initial=0) < step.model.sizes[is_given]).any()),
        has_gradient=outline.consumed.exists,
        norms=outline.before.norm,
        given_norms=np.sqrt(given.power),
        unexplained=weighing.unexplained,
        is_inexact=np.isin(params, step.consumed.param[step.consumed_replicas.is_inexact]) & ~step.reduced_inside,
        has_unequal_replicas=CheckName.REPLICAS_AGREE in checked.verdict.failed() or checked.wrong_clipping is not None,
        is_clipped=np.any([clipping.members for clipping in limited] or [params < 0], axis=0),
        has_limit=bool(limited),
        coefficient=outline.coefficient,
        clip_rtol=max(outline.clip_bound, SUM_RTOL),
        loss_scale=step.loss_scale,
        ruins_weights=step.ruins_weights,
        is_idle=outline.updated.exists & ~outline.consumed.exists & ~outline.is_fused,
        is_fused=outline.is_fused,
        is_frozen=outline.weights.exists & ~outline.updated.exists,
        is_unclipped=checked.unclipped,
        counts=np.array([group.count for group in outline.groups]),
        skipped_windows=max(given.microbatches // step.usual_passes - 1, 0) if is_after_overflow else 0,
    )
