"""The check that every backward pass counts once in the gradients that reach the clip."""

import math
from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BOUNDED, Check, CheckName
from clipcheck.judge.joining.contributions import Contributions
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.joining.weighing import Weighting
from clipcheck.judge.step_checks.findings import StepFinding

_NAME = CheckName.COUNTED_ONCE


def check_counting(step: RecordedStep) -> Iterator[StepFinding]:
    """Check each weighting of the microbatches and ranks, and that nothing is left over from the step before."""
    weighing = step.weighing
    if not weighing.is_weighed.any():
        return
    yield StepFinding.of(_NAME, Check(BOUNDED))
    if weighing.is_blurred:
        yield StepFinding.noting(Note(Noted.WEIGHTS_BLURRED))
    if step.contributions.overflows.any():
        yield StepFinding.noting(Note(Noted.DISCARDED, steps=(step.number,)))
    if weighing.is_rounded_to_16_bits:
        yield StepFinding.noting(Note(Noted.SUMS_IN_16_BITS))
    if weighing.is_stale.any():
        is_most = weighing.is_stale.sum() > 0.9 * (weighing.is_explained & (step.model.sizes > 16)).sum()
        cause = Cause(CauseKind.STALE, () if is_most else step.model.names(weighing.is_stale), evidence=ev.NotCleared())
        yield StepFinding.failure(_NAME, "the gradients hold those of the step before", cause)
    for weighting in weighing.weightings:
        if not weighting.is_even:
            yield from _of_uneven(step, weighting)
    is_mixed = weighing.unexplained & _has_equal_shards(step)
    if is_mixed.any():
        cause = Cause(CauseKind.SHARDS_MIXED, step.model.names(is_mixed))
        yield StepFinding.failure(_NAME, "different shards have the same gradient", cause)
    elif weighing.unexplained.any():
        yield StepFinding.not_judged(Reason(Why.NOT_CONTRIBUTIONS, names=step.model.names(weighing.unexplained)))
    is_thrown_away = (step.contributions.power > 0) & step.weights.wholes.exists & ~(step.before.wholes.norm != 0)
    if is_thrown_away.any():
        yield StepFinding.noting(Note(Noted.GRADIENTS_THROWN_AWAY, names=step.model.names(is_thrown_away)))


def _has_equal_shards(step: RecordedStep) -> np.ndarray:
    """Return whether each parameter's shards all have the very same norm."""
    before = step.before
    shards, largest = before.per_param(np.ones(len(before))), before.per_param(before.norm, largest=True)
    return (shards > 1) & (largest == -before.per_param(-before.norm, largest=True))


def check_early_clips(step: RecordedStep) -> Iterator[StepFinding]:
    """Check only that no clip has acted on gradients that were incomplete, or not yet summed."""
    if step.is_summed_after_the_clip:
        cause = Cause(CauseKind.CLIPPED_EARLY, step.model.names(step.replicas.params))
        yield StepFinding.failure(_NAME, "the gradients are summed only after the clip", cause)
    for finding in check_counting(step):
        if finding.cause is not None and finding.cause.kind is CauseKind.CLIPPED_EARLY:
            yield finding


def _of_uneven(step: RecordedStep, weighting: Weighting) -> Iterator[StepFinding]:
    given, sizes = step.contributions, step.model.sizes
    is_all = sizes[weighting.params].sum() > 0.99 * sizes[step.weighing.is_weighed].sum()
    names = () if is_all else step.model.names(weighting.params)
    if weighting.kept is not None:
        yield _of_kept_shards(step, weighting)
        return
    is_zero, is_absent = weighting.is_zero, np.isnan(weighting.cells)
    ranks = np.flatnonzero((is_zero | is_absent).all(0) & is_zero.any(0)).tolist()
    if ranks:
        cause = Cause(CauseKind.NEVER_SUMMED, names, ranks=tuple(ranks), evidence=ev.RanksLeftOut())
        yield StepFinding.failure(_NAME, f"the gradients hold nothing from {name_ranks(ranks)}", cause)
        return
    if _is_clipped_on_the_way(step, weighting):
        cause = Cause(CauseKind.CLIPPED_EARLY, names, evidence=ev.ClipsEachMicrobatch())
        yield StepFinding.failure(_NAME, "a clip has scaled the earlier microbatches down", cause)
        return
    dropped = is_zero & ~_is_not_meant_to_count(step, weighting)
    unequal = [] if weighting.is_even_but_for(is_zero) else list(_of_unequal_weights(step, weighting, names))
    # Microbatches that are divided again and again end up next to nothing.
    is_rescaled = any(finding.cause and isinstance(finding.cause.evidence, ev.Rescaled) for finding in unequal)
    if dropped.any() and not is_rescaled and not _is_a_discarded_start(step, is_zero):
        yield StepFinding.failure(_NAME, "the gradients lack a microbatch", dropped_cause(given, weighting, names))
    elif unequal:
        yield from unequal
    elif dropped.any():
        yield StepFinding.noting(Note(Noted.DISCARDED, steps=(step.number,), numbers=(dropped.any(1).sum(),)))


def _is_clipped_on_the_way(step: RecordedStep, weighting: Weighting) -> bool:
    """Return whether each pass but the first follows a clip, and the earlier count less.

    A job that clears the gradients after such a clip, as for too large a norm, leaves nothing at all of them.
    """
    passes = max(step.contributions.passes, key=len)
    if len(passes) < 2 or not all(lines[0].follows_clip for lines in passes[1:]):
        return False
    is_cleared = (weighting.is_zero | np.isnan(weighting.cells))[:-1].all()
    return not is_cleared or (step.is_probe and len(passes) == step.usual_passes)  # its clips leave next to nothing


def dropped_cause(given: Contributions, weighting: Weighting, names: tuple[str, ...]) -> Cause:
    """Return the cause of a weighting in which some cells are zero."""
    is_zero = weighting.is_zero
    ranks = np.flatnonzero(is_zero.any(0))
    is_everywhere = len(ranks) == (~np.isnan(weighting.cells)).any(0).sum()
    evidence = ev.Dropped(given.microbatches_in(weighting.lacking_rows), given.microbatches)
    return Cause(
        CauseKind.MICROBATCHES_DROPPED, names, ranks=() if is_everywhere else tuple(ranks.tolist()), evidence=evidence
    )


def _of_kept_shards(step: RecordedStep, weighting: Weighting) -> StepFinding:
    """A microbatch that was never reduced counts only in the shards of the rank that computed it."""
    assert weighting.kept is not None
    given, names = step.contributions, step.model.names(weighting.params)
    is_unsummed = (weighting.is_zero | np.isnan(weighting.cells)).all(1)
    is_local = is_unsummed & (np.abs(weighting.kept) > 0.1)
    if not is_local.any():
        return StepFinding.not_judged(Reason(Why.NOT_CONTRIBUTIONS, names=names))
    axes = step.model.params[weighting.params[0]].placement.split_axes[:1]
    evidence = (
        ev.UnsummedShards() if is_unsummed.all() else ev.Unreceived(given.microbatches_in(is_local), given.microbatches)
    )
    cause = Cause(CauseKind.NEVER_SUMMED, names, axes=axes, evidence=evidence)
    return StepFinding.failure(_NAME, "shards hold only their own rank's samples", cause)


def _is_not_meant_to_count(step: RecordedStep, weighting: Weighting) -> np.ndarray:
    """Return the cells that are no microbatch of these parameters.

    Such a pass sees samples that count in another, as in SAM, LBFGS or an adversarial attack. Or it is made for another
    optimizer, as a generator's is through the discriminator.
    """
    given, is_zero = step.contributions, weighting.is_zero
    is_other = np.zeros(given.shape, bool)
    is_counted_elsewhere = _counted_by_other_optimizers(step, weighting)
    for rank in np.flatnonzero(is_zero.any(0)):
        passes = [lines[0] for lines in given.passes[rank]]
        rows = [given.row_of(microbatch) for microbatch in range(len(passes))]
        counted = [one for one, row in zip(passes, rows, strict=True) if not is_zero[row, rank]]
        for microbatch, (one, row) in enumerate(zip(passes, rows, strict=True)):
            labels = [term.targets for term in one.losses]
            shares_forward = bool(one.inputs) and [later.inputs for later in passes[microbatch + 1 :][:1]] == [0]
            is_other[row, rank] = shares_forward or any(
                (one.inputs and other.inputs == one.inputs)
                or (one.has_free_input and any(labels) and [term.targets for term in other.losses] == labels)
                or (is_counted_elsewhere[row, rank] and other.count != one.count)
                for other in counted
            )
    return is_other


def _counted_by_other_optimizers(step: RecordedStep, weighting: Weighting) -> np.ndarray:
    consumed, is_counted = step.consumed, np.zeros(weighting.cells.shape, bool)
    updates = set(consumed.update[np.isin(consumed.param, weighting.params)].tolist())
    for other in step.weighing.weightings:
        if not updates.issuperset(consumed.update[np.isin(consumed.param, other.params)].tolist()):
            is_counted |= ~other.is_zero & ~np.isnan(other.cells)
    return is_counted


def _is_a_discarded_start(step: RecordedStep, dropped: np.ndarray) -> bool:
    """Return whether the first passes were a warm-up, or a whole window that the job skipped, as for an overflow."""
    given = step.contributions
    is_counted = (given.is_given & ~dropped).any(1)
    start = int(np.argmax(is_counted))
    if dropped[start:].any():
        return False
    if step.is_first or given.overflows[:start].any():
        return True
    after_last = int(np.flatnonzero(dropped.any(1))[-1]) + 1
    follows_clip = any(lines[0].follows_clip for passes in given.passes for lines in passes[after_last : start + 1])
    return follows_clip or after_last <= given.microbatches - step.usual_passes <= start


def _of_unequal_weights(step: RecordedStep, weighting: Weighting, names: tuple[str, ...]) -> Iterator[StepFinding]:
    """Unequal weights are right if they make the tokens count the same."""
    if step.tokens.are_even:
        yield StepFinding.noting(Note(Noted.WEIGHED_BY_TOKENS))
        return
    cells = np.where(weighting.is_zero, np.nan, weighting.cells)
    tolerance, rows = weighting.tolerance, ~np.isnan(cells).all(1)
    by_microbatch = np.nanmean(cells[rows], axis=1)
    is_by_microbatch = not (np.abs(cells[rows] - by_microbatch[:, None]) > tolerance[rows]).any()
    lowest, highest = float(np.nanmin(cells)), float(np.nanmax(cells))
    evidence: ev.Evidence = ev.PartWeights(1.0, highest / lowest)
    if is_by_microbatch:
        evidence = ev.MicrobatchWeights(tuple((by_microbatch / by_microbatch.min()).tolist()))
    message = f"the microbatches of the ranks count from 1 to {highest / lowest:.3g} times"
    rtol = float(np.median((tolerance / np.abs(cells))[~np.isnan(cells)]))
    if is_by_microbatch and (ratio := _common_ratio(step, by_microbatch, rtol)):
        evidence = ev.Rescaled(ratio, step.contributions.microbatches)
    elif not step.tokens.are_read and not _is_doubled(cells / lowest, rtol):
        yield StepFinding.not_judged(Reason(Why.UNEQUAL_WEIGHTS, numbers=(highest / lowest,)))
        return
    yield StepFinding.failure(_NAME, message, Cause(CauseKind.TOKEN_WEIGHTING, names, evidence=evidence))


def _common_ratio(step: RecordedStep, weights: np.ndarray, rtol: float) -> float | None:
    """Return the factor that the sum so far is given after each microbatch, if there is one."""
    ratios = weights[:-1] / weights[1:]
    if not ratios.size or not np.allclose(ratios, np.median(ratios), rtol=2 * rtol, atol=0) or ratios.min() <= 0:
        return None
    ratio = float(np.median(ratios))
    whole = round(max(ratio, 1 / ratio))
    is_a_count = whole > 1 and (len(step.model.ranks) % whole == 0 or whole == len(weights))
    if is_a_count and math.isclose(max(ratio, 1 / ratio), whole, rel_tol=2 * rtol):
        return float(whole) if ratio > 1 else 1 / whole
    return ratio if len(ratios) > 1 and rtol < abs(ratio - 1) / 4 else None


def _is_doubled(cells: np.ndarray, rtol: float) -> bool:
    """Return whether each microbatch of a rank counts once or twice. No count of tokens would give just that."""
    weights = cells[~np.isnan(cells)]
    is_once_or_twice = np.isclose(weights, 1, rtol=2 * rtol) | np.isclose(weights, 2, rtol=2 * rtol)
    return bool(is_once_or_twice.all()) and rtol < 0.1 and len(weights) > 2
