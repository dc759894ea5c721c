"""Judges one recording by itself: its norms, its coefficients and its copies."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Quoted
from clipcheck.core.observation import Observation
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import never_summed
from clipcheck.diagnosis.fields import located
from clipcheck.judge import gradients, norms
from clipcheck.recording.judging.clippings import Clipping, Rounding, find_clippings
from clipcheck.recording.judging.layouts import param_layouts
from clipcheck.recording.judging.replicas import Replicas, compare_copies
from clipcheck.recording.judging.steps import Step

_GRADIENT = "the gradient of {}"


@dataclass(eq=False)
class JudgedClipping:
    """A clipping, with the call that decides its verdict."""

    clipping: Clipping
    call: Observation
    verdict: Verdict


class JudgedStep:
    """The checks on one step that need no reference."""

    def __init__(
        self, step: Step, unclipped: Collection[int] | None, is_first: bool, rounding: Rounding = "usual"
    ) -> None:
        self.step = step
        self.copies = compare_copies(step.before, step.precision.distance, step.floors)
        self.clippings: list[JudgedClipping] = []
        self._weights = self._missing = self._after = Check()
        self._is_summed_later = False
        """Whether the copies that differ before the clip are equal when the optimizers get them."""
        checks: dict[CheckName, Check] = {}
        if step.skipping:
            checks[CheckName.NONFINITE] = _check_skipping(step)
        else:
            checks[CheckName.REPLICAS_AGREE] = self._check_copies(is_first)
        if not step.skipping and not self._is_summed_later:
            found = find_clippings(step, self.copies, unclipped)
            self.clippings = [_judge_clipping(each, rounding) for each in found if _is_a_norm_clip(each)]
        self._late = _check_late_clip(step)
        if self._late.grade == OUTSIDE:
            checks[CheckName.GRADS] = self._late
        for name, check in (pair for each in self.clippings for pair in each.verdict.checks.items()):
            checks[name] = max(checks.get(name, check), check, key=lambda each: each.severity)
        self.shown = next((each for each in self.clippings if each.verdict.failed()), next(iter(self.clippings), None))
        self.verdict = dataclasses.replace(self.shown.verdict, checks=checks) if self.shown else Verdict(checks)

    def _check_copies(self, is_first: bool) -> Check:
        step = self.step
        self._missing = _check_missing(step)
        if is_first:
            no_floors = np.zeros(len(step.model.params))
            self._weights = compare_copies(step.weights, step.precision.roundoff, no_floors).check("the weight {}")
        if step.consumed is not step.before:
            after = compare_copies(step.consumed, step.precision.distance, np.zeros(len(step.model.params)))
            self._is_summed_later = self.copies.params.size > 0 and not np.isin(self.copies.params, after.params).any()
            if not self.copies.is_inexact.any():
                self._after = after.check(f"after the clip, {_GRADIENT}", after.is_inexact)
        checks = [self.copies.check(_GRADIENT), self._missing, self._weights, self._after]
        return max(checks, key=lambda check: check.severity[0])

    @functools.cached_property
    def unclipped(self) -> np.ndarray:
        """Whether each parameter has a gradient that the step's clips are not given. Without a clip, none counts."""
        if not self.clippings:
            return np.zeros(len(self.step.model.params), bool)
        return (self.step.consumed.wholes.norm > 0) & ~np.any(
            [each.clipping.members for each in self.clippings], axis=0
        )

    @property
    def starts_apart(self) -> bool:
        """Whether copies of a weight differ before the first update."""
        return self._weights.grade == OUTSIDE

    @property
    def fails_outside_the_clip(self) -> bool:
        """Whether copies differ, ranks disagree on skipping the step, or the clip comes too late."""
        failed = self.verdict.failed()
        return CheckName.REPLICAS_AGREE in failed or self._late.grade == OUTSIDE or bool(failed and self.step.skipping)

    def causes_outside_the_clip(self) -> list[Cause]:
        """Return the causes of that. Copies that differ through a fault of the clip get none here."""
        step, causes = self.step, []
        if step.skipping:
            quoted = Quoted(CheckName.NONFINITE, self.verdict.checks[CheckName.NONFINITE].message)
            return [Cause(CauseKind.OVERFLOW_DISAGREEMENT, ranks=tuple(step.skipping), evidence=quoted)]
        if self._is_summed_later:
            causes.append(Cause(CauseKind.CLIPPED_EARLY, tuple(step.model.names(self.copies.params))))
        elif self.copies.is_apart.any() and not (self.starts_apart and _share_one_batch(step)):
            causes += _never_summed(self.copies, step)
        if self._after.grade == OUTSIDE and not any(each.verdict.failed() for each in self.clippings):
            causes.append(_quoting(CauseKind.RANK_ROUNDING, self._after))
        if self._missing.grade == OUTSIDE:
            causes.append(_quoting(CauseKind.NEVER_SUMMED, self._missing))
        if self.starts_apart:
            causes.append(_quoting(CauseKind.WEIGHTS_DIFFER, self._weights))
        if self._late.grade == OUTSIDE:
            causes.append(Cause(CauseKind.NOT_SCALED, evidence=Quoted(CheckName.GRADS, self._late.message)))
        return causes


def _share_one_batch(step: Step) -> bool:
    """Such ranks need not sum the gradients of their copies, which differ as soon as any of their weights do."""
    return len({tuple(passes.rows) for passes in step.passes}) == 1


def _quoting(kind: CauseKind, check: Check) -> Cause:
    return Cause(kind, ranks=check.ranks, evidence=Quoted(CheckName.REPLICAS_AGREE, check.message))


def _never_summed(copies: Replicas, step: Step) -> list[Cause]:
    by_axis: dict[str, list[str]] = {}
    numbers = copies.params
    if not step.has_clip and (turned := copies.turned(step.precision.roundoff)).size:
        numbers = turned  # a clip that was not found has given each rank's other gradients a factor of its own
    for number in numbers.tolist():
        for axis in copies.axes(number) or [""]:
            by_axis.setdefault(axis, []).append(step.model.params[number].name)
    causes = [
        never_summed(own, axis) if axis else Cause(CauseKind.NEVER_SUMMED, tuple(own)) for axis, own in by_axis.items()
    ]
    layouts = list(param_layouts(step.before, step.dtypes).values())
    return [located(cause, layouts) for cause in causes]


def _check_skipping(step: Step) -> Check:
    others = tuple(rank for rank in range(len(step.updates)) if rank not in step.skipping)
    if not others:
        return Check()
    message = f"{name_ranks(step.skipping)} skipped the update for an overflow, and {name_ranks(others)} did not"
    return Check(OUTSIDE, message=message, ranks=others)


def _check_late_clip(step: Step) -> Check:
    limits = [rank.late_clips[step.number] for rank in step.model.ranks if step.number in rank.late_clips]
    norm = math.hypot(*step.consumed.wholes.norm)
    if not limits or not norm > max(limits) * (1 + step.precision.length):
        return Check()
    return Check(OUTSIDE, message=f"the optimizer consumed a norm of {norm:.6g}, and max_norm is {max(limits):.6g}")


def _check_missing(step: Step) -> Check:
    """Check that no copy of a weight lacks a gradient which another copy has."""
    weights, consumed = step.weights, step.consumed
    lacks = ~weights.is_held_in(consumed) & np.isin(weights.slot, consumed.slot[consumed.norm > 0])
    if not lacks.any():
        return Check()
    number = weights.param[lacks][0]
    ranks = tuple(weights.rank[lacks & (weights.param == number)].tolist())
    message = f"{step.model.params[number].name} has no gradient on {name_ranks(ranks)}, though its other copies have"
    return Check(OUTSIDE, message=message, ranks=ranks)


def _is_a_norm_clip(clipping: Clipping) -> bool:
    """Unless it was told a max_norm, code that does not give all of a rank's gradients one factor is no norm clip."""
    if clipping.max_norm is not None or not math.isfinite(clipping.expected.norm):
        return True
    step, rows = clipping.step, clipping.deciding_rows
    ratios = step.scaled.factor[rows] / clipping.factors[step.before.rank[rows]]
    slack = 2 * clipping.expected.bounds.element(clipping.expected.dtype)
    return not step.scaled.turn[rows].any() and not (np.abs(ratios - 1) > slack).any()


def _judge_clipping(clipping: Clipping, rounding: Rounding) -> JudgedClipping:
    """What fails only by more than the usual rounding in 16 bits is judged again, by the worst."""
    if rounding != clipping.rounding and clipping.is_16_bits:
        clipping = dataclasses.replace(clipping, rounding=rounding)
    call = clipping.observation(clipping.deciding_rows)
    judged = JudgedClipping(clipping, call, judge_observation(clipping, call))
    if rounding == "usual" and clipping.is_16_bits and judged.verdict.failed():
        at_worst = _judge_clipping(clipping, "worst")
        return judged if at_worst.verdict.failed() else at_worst
    return judged


def judge_observation(clipping: Clipping, call: Observation) -> Verdict:
    """Make the checks that the recording can decide, on an observation of the clipping."""
    has_norm = any(norm is not None for norm in clipping.norms)
    if not math.isfinite(call.expected.norm):
        return Verdict({CheckName.NONFINITE: norms.check_nonfinite(call)[CheckName.NONFINITE]} if has_norm else {})
    checks = norms.check_norms(call) if has_norm else {}
    if has_norm and clipping.copies.is_inexact.any() and checks[CheckName.NORM].grade != OUTSIDE:
        checks[CheckName.RANKS_AGREE] = Check(BOUNDED if checks[CheckName.RANKS_AGREE].grade == OUTSIDE else BITWISE)
    if not call.clipped:
        return Verdict(checks)
    verdict = gradients.check_gradients(call)
    checks[CheckName.COEFFICIENT] = checks[CheckName.GRADS] = _of_summaries(
        clipping, verdict.checks[CheckName.COEFFICIENT]
    )
    if turned := _check_turns(clipping, clipping.rows):
        checks[CheckName.GRADS] = turned
    return dataclasses.replace(verdict, checks=checks)


def _of_summaries(clipping: Clipping, check: Check) -> Check:
    """A ratio of two norms is not exact, so only gradients that were left alone can be shown to have the right bits."""
    if check.grade == OUTSIDE:
        return dataclasses.replace(check, ulps=None)
    is_exact = clipping.expected.coefficient == 1 and clipping.step.scaled.is_untouched[clipping.rows].all()
    return Check(BITWISE if is_exact else BOUNDED, check.error, check.bound)


def _check_turns(clipping: Clipping, rows: Sequence[int] | np.ndarray) -> Check | None:
    step = clipping.step
    turns = step.scaled.turn[rows]
    if not turns.any():
        return None
    row = rows[int(np.argmax(turns))]
    place = f"{step.model.params[step.before.param[row]].name} on {name_ranks([step.before.rank[row]])}"
    ranks = tuple(np.unique(step.before.rank[rows][turns > 0]).tolist())
    message = f"the optimizer consumed a gradient for {place} that is no multiple of the one that the clip was given"
    return Check(OUTSIDE, float(turns.max()), message=message, ranks=ranks)
