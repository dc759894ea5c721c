"""The checks on a recorded job that need several of its steps, and no reference."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.pieces import SIDE
from clipcheck.core.precision import WIDEST
from clipcheck.core.recording_format import SHORT_WINDOW
from clipcheck.core.remarks import Note, Noted
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BOUNDED, Check, CheckName
from clipcheck.judge.joining.contributions import accumulating, is_finite
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.sketches import lengths
from clipcheck.judge.joining.snapshots import JobSnapshot, read_snapshot
from clipcheck.judge.step_checks.findings import StepFinding
from clipcheck.judge.tallies import StepTally

_LEAST_TELLING_SCALE = 64
"""A job may well divide its loss by a smaller number."""
_GROWTH = 4
"""The probe's contributions are 16 times as large or more. What follows them grows at least this much."""


class Run(NamedTuple):
    """What is kept of a job's steps."""

    model: JobModel
    steps: Sequence[StepTally]
    """Those that made an update, in order."""
    probe: StepTally | None


def check_short_window(run: Run) -> Iterator[StepFinding]:
    """Fail a step with fewer microbatches than the others, whose mean is still taken over the full count."""
    steps = [step for step in run.steps if step.total is not None]
    full = max(steps, key=lambda step: step.microbatches, default=None)
    if full is None or not math.isclose(full.total or 0, 1, rel_tol=full.total_rtol):
        return
    for step in steps:
        share = step.microbatches / full.microbatches
        is_alike = np.array_equal(step.has_gradient, full.has_gradient)
        if (
            is_alike
            and share < 1 - 2 * step.total_rtol
            and math.isclose(step.total or 0, share, rel_tol=step.total_rtol)
        ):
            if SHORT_WINDOW in run.model.recording.settings.policies:
                yield StepFinding.noting(Note(Noted.SHORT_WINDOW_DECLARED))
                return
            evidence = ev.ShortWindow(step.number, step.microbatches, full.microbatches)
            message = f"step {step.number}: the gradient is {share:.3g} times the mean over its tokens"
            cause = Cause(CauseKind.GRADIENT_FACTOR, factor=share, evidence=evidence)
            yield StepFinding.failure(CheckName.TOKEN_WEIGHTS, message, cause)
            return


def check_unscaling(run: Run) -> Iterator[StepFinding]:
    """Fail gradients that are divided by a loss scale which was never applied, or by that of the next step."""
    steps = [step for step in (*run.steps, run.probe) if step is not None]
    for step, following in itertools.zip_longest(run.steps, steps[1:]):
        scale, total = step.loss_scale, step.total
        suspects = [(1.0, scale)] if scale > _LEAST_TELLING_SCALE else []
        has_mean = any(math.isclose(other.total or 0, 1, rel_tol=other.total_rtol) for other in run.steps)
        if has_mean and following is not None and following.number == step.number + 1 and following.loss_scale != scale:
            suspects.append((scale, following.loss_scale))
        for applied, divided in suspects:
            if total is not None and math.isclose(total, applied / divided, rel_tol=step.total_rtol):
                evidence = ev.WrongUnscaling(step.number, applied, divided)
                message = f"step {step.number}: the gradient is {total:.3g} times the mean over its tokens"
                cause = Cause(CauseKind.GRADIENT_FACTOR, factor=applied / divided, evidence=evidence)
                yield StepFinding.failure(CheckName.TOKEN_WEIGHTS, message, cause)
                return


def check_clip_is_given_gradients(run: Run) -> Iterator[StepFinding]:
    """Fail a clip whose input is no sum of the contributions, and does not grow with them, such as Muon's update."""
    if run.probe is None or not run.steps or not run.probe.has_limit:
        return
    last, probe = run.steps[-1], run.probe
    has_grown = probe.given_norms > 2 * _GROWTH * last.given_norms
    stays = (probe.norms < _GROWTH / 2 * last.norms) & (last.given_norms > 0)
    if (chosen := last.unexplained & probe.unexplained & probe.is_clipped & has_grown & stays).any():
        names = run.model.names(chosen)
        cause = Cause(CauseKind.NOT_THE_GRADIENT, names, evidence=ev.Transformed(math.hypot(*last.norms[chosen])))
        yield StepFinding.failure(CheckName.COUNTED_ONCE, f"the clip is not given the gradient of {names[0]}", cause)


def check_clip_uses_its_own_step(run: Run) -> Iterator[StepFinding]:
    """Fail a hand-written clip whose factor is one max_norm over the norm of the step before, and not over its own."""
    steps = [*run.steps, *filter(None, [run.probe])]
    pairs = [(one, later) for one, later in itertools.pairwise(steps) if later.number == one.number + 1]
    acting = [(one, later) for one, later in pairs if later.coefficient < 0.99 and not later.has_limit]
    limits = [later.coefficient * one.norm for one, later in acting]
    own = [later.coefficient * later.norm for _, later in acting]
    rtol = max((later.clip_rtol for _, later in acting), default=0.0)
    if len(acting) > 1 and np.ptp(limits) <= rtol * max(limits) and np.ptp(own) > 10 * rtol * max(own):
        one, later = acting[0]
        evidence = ev.EarlierNorm(later.number - 1, one.number - 1, one.norm, later.norm, clips_by_it=True)
        message = f"step {later.number} is clipped by the norm of step {one.number}"
        yield StepFinding.failure(CheckName.COEFFICIENT, message, Cause(CauseKind.STALE, evidence=evidence))


def check_skipped_steps(run: Run) -> Iterator[StepFinding]:
    """Report the steps that a GradScaler skipped, recorded or not. All ranks must skip the same."""
    ranks = run.model.ranks
    if skipped := sorted({number for rank in ranks for number in rank.skipped}):
        yield StepFinding.noting(Note(Noted.SKIPPED, steps=tuple(skipped)))
    for number in skipped if run.model.recording.is_orderly else ():
        others = [index for index, rank in enumerate(ranks) if number not in rank.skipped]
        if others and not any(number in rank.updates for rank in ranks):
            message = f"step {number}: some ranks skipped the update for an overflow, and {name_ranks(others)} did not"
            cause = Cause(CauseKind.OVERFLOW_DISAGREEMENT, evidence=ev.Quoted(CheckName.NONFINITE, message))
            yield StepFinding.failure(CheckName.NONFINITE, message, cause)
            return


def check_scale_backs_off(run: Run) -> Iterator[StepFinding]:
    """State a loss scale that stays as it is after an overflow. It may be fixed, or at its floor."""
    updates = run.model.ranks[0].updates
    for number, (update, *_) in updates.items():
        scale = update.passes.loss_scale
        if update.is_skipped and number + 1 in updates and updates[number + 1][0].passes.loss_scale == scale:
            yield StepFinding.noting(Note(Noted.SCALE_KEPT, steps=(number,), numbers=(scale,)))
            return


def check_recovery(run: Run) -> Iterator[StepFinding]:
    """Fail a job that makes no more updates, since it adds finite contributions to gradients that are not."""
    window = max((step.passes for step in run.steps), default=0)
    for rank in run.model.ranks if window else ():
        last = max(number for number, updates in rank.updates.items() if not updates[0].is_skipped)
        passes = [lines for number in rank.backward_passes if number > last for lines in accumulating(rank, number)]
        later = passes[-2 * window :]
        is_stuck = all(lines[0].adds_to_nonfinite and is_finite(rank, lines) for lines in later)
        if is_stuck and len(passes) > len(later):
            message = f"after step {last}, finite contributions are added to gradients that are not finite"
            yield StepFinding.failure(CheckName.NONFINITE, message, Cause(CauseKind.STALE, evidence=ev.NoRecovery()))
            return


def check_skips_are_not_counted(run: Run) -> Iterator[StepFinding]:
    """Fail an optimizer whose count of steps also grows in a step that makes no update."""
    for one, later in itertools.pairwise(run.steps):
        by_scaler = sum(one.number < number < later.number for number in run.model.ranks[0].skipped)
        skipped, updates = by_scaler + later.skipped_windows, later.number - one.number - by_scaler
        is_counted = (one.counts > 0) & (later.counts > 0)
        if skipped and is_counted.any() and (later.counts - one.counts == updates + skipped)[is_counted].all():
            count = int(later.counts.max())
            evidence = ev.OtherCount(later.number, count, count - skipped, has_reference=False)
            message = f"after step {later.number}, the optimizer has counted {count} steps"
            yield StepFinding.failure(CheckName.UPDATE, message, Cause(CauseKind.STEP_COUNT, evidence=evidence))
            return


def check_clip_follows_the_gradients(run: Run) -> Iterator[StepFinding]:
    """Fail a clip that leaves out just those of its optimizer's parameters that had no gradient in the first step."""
    first, *others = [*run.steps, *filter(None, [run.probe])]
    for step in () if first.is_unclipped.any() else others:
        is_new = first.is_idle & (step.norms > 0)
        if is_new.any() and np.array_equal(is_new, step.is_unclipped):
            names = run.model.names(is_new)
            cause = Cause(CauseKind.LEFT_OUT, names, evidence=ev.ListedOnce())
            yield StepFinding.failure(CheckName.GRADS, f"step {step.number}: {names[0]} is not clipped", cause)
            return


def _weights_over_time(model: JobModel) -> Iterator[tuple[int, JobSnapshot]]:
    """Yield the weights that the first recorded step started from, those after each, and those of later steps."""
    steps = model.recording.steps
    for index, number in enumerate(steps):
        updates = [rank.updates[number] for rank in model.ranks]
        if not index:
            yield number - 1, read_snapshot(model, [[update.weights for update in of_rank] for of_rank in updates])
        yield number, read_snapshot(model, [[update.updated for update in of_rank] for of_rank in updates])
    ends = [sorted(final.step for final in rank.final_weights) for rank in model.ranks]
    for end in dict.fromkeys(ends[0]):
        if end > steps[-1] and all(of_rank.count(end) == ends[0].count(end) for of_rank in ends):
            blocks = [[final.weights for final in rank.final_weights if final.step == end] for rank in model.ranks]
            yield end, read_snapshot(model, blocks)


def check_replicas_stay_equal(run: Run) -> Iterator[StepFinding]:
    """Fail replicas of a weight that part by more than rounding explains of how far it has moved.

    Equal gradients must give equal updates. Where a GPU rounds them differently, Adam can make much of that.
    """
    if len(run.model.ranks) < 2 or not run.steps or any(step.has_unequal_replicas for step in run.steps):
        return
    is_inexact = np.any([step.is_inexact for step in run.steps], axis=0)
    rtol = np.where(is_inexact, WIDEST, max(step.rtol for step in run.steps))
    last_step, last_sketch = np.zeros(len(rtol), int), np.full((len(rtol), SIDE * SIDE), np.nan)
    allowed, checked = np.zeros(len(rtol)), 0
    for number, weights in _weights_over_time(run.model):
        exists, distances = weights.wholes.exists, np.zeros(len(rtol))
        is_unequal = weights.checksum != weights.checksum[weights.first_replica]
        apart = weights.distances_from_first(np.flatnonzero(is_unequal))
        np.maximum.at(distances, weights.param, np.nan_to_num(apart))
        moved = lengths(weights.wholes.sketch - last_sketch)
        allowed = np.where(exists, np.where(np.isnan(moved), distances, allowed + rtol * moved), allowed)
        if (is_wrong := (distances > allowed) & (moved > 0)).any():
            evidence = ev.ReplicasPart(int(last_step[is_wrong].min()), number)
            names = run.model.names(is_wrong)
            message = f"after step {number}, the copies of the weight {names[0]} differ"
            yield StepFinding.failure(
                CheckName.REPLICAS_AGREE, message, Cause(CauseKind.WEIGHTS_DIFFER, names, evidence=evidence)
            )
            return
        last_step[exists], last_sketch[exists] = number, weights.wholes.sketch[exists]
        checked = number if not weights.is_first.all() else checked
    if checked >= run.steps[0].number:
        yield StepFinding.of(CheckName.UPDATE, Check(BOUNDED))
        yield StepFinding.noting(Note(Noted.CHECKED_WEIGHTS, steps=(checked,)))


def check_tied_weights(run: Run) -> Iterator[StepFinding]:
    """Fail the one weight that the first and the last stage both start from, if they do not add up its gradients.

    Stages that are seeded alike, or have cloned layers, share more than one.
    """
    model, last = run.model, max(run.model.axes.stages)
    by_weights: dict[tuple, list[int]] = {}
    for number, param in enumerate(model.params):
        tensor = param.parts[0].first
        if last and not tensor.is_constant and tensor.gradient_bits:
            by_weights.setdefault((param.shape, tensor.weight_bits), []).append(number)
    shared = [numbers for numbers in by_weights.values() if len(numbers) > 1]
    if len(shared) != 1 or len(by_weights) < 4 or len(model.params[shared[0][0]].shape) != 2:
        return
    one, other, *more = (model.params[number] for number in shared[0])
    if not more and {one.parts[0].first.stage, other.parts[0].first.stage} == {0, last}:
        cause = Cause(CauseKind.NEVER_SUMMED, (one.name, other.name), axes=("pp",), evidence=ev.UntiedStages())
        yield StepFinding.failure(
            CheckName.REPLICAS_AGREE, f"{one.name} and {other.name} get different gradients", cause
        )


RUN_CHECKS: list[Callable[[Run], Iterable[StepFinding]]] = [
    check_tied_weights,
    check_short_window,
    check_unscaling,
    check_clip_is_given_gradients,
    check_clip_uses_its_own_step,
    check_clip_follows_the_gradients,
    check_skipped_steps,
    check_scale_backs_off,
    check_recovery,
    check_skips_are_not_counted,
    check_replicas_stay_equal,
]
