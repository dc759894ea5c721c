"""Finds the cause in a trainer that hides its gradients, so that only its update and perhaps its norm are known.

An active clip cancels a factor on the gradients, and an inactive one uses no norm. So the trainer is run twice more.
With a threshold that nothing reaches, the update is the gradients. If those are right, a low threshold shows which norm
scales which elements. If that is right too, only the norm that is returned can be wrong.
"""

import dataclasses
import math

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core import reference
from clipcheck.core.causes import Basis, Cause, CauseKind
from clipcheck.core.verdict import CheckName
from clipcheck.diagnosis.factors import axis_divisors, matching_divisors, off_by
from clipcheck.diagnosis.fields import based_on
from clipcheck.diagnosis.pieces import diagnose_pieces
from clipcheck.diagnosis.step_gradients import GradientSearch
from clipcheck.diagnosis.step_norms import infer_norm
from clipcheck.diagnosis.step_setup import StepSetup, explains, joined, loss_scales, tolerance_of
from clipcheck.judge.differences import length
from clipcheck.judge.tensors import with_expected
from clipcheck.judge.training import JudgedRun

_OUT_OF_REACH = 2.0**20
"""Times the largest norm. Gradients that still carry a loss scale do not reach it either."""
_LOW = 1 / 8
"""Times the smallest norm. It clips each of many shards too, and leaves an update well above the weights' rounding."""
_VANISHING = 2.0**-10
"""An update that is this much too small is lost in the weights' rounding, so that no fit can match it closely."""


def diagnose_hidden(trial: JudgedRun, number: int, setup: StepSetup) -> Cause | None:
    """Return the cause of a failing step whose update was read off, or None if none fits."""
    norms = [step.norm for step in trial.reference.exact if 0 < step.norm < math.inf]
    steps = number + 2  # one more shows a clip that goes by the step before
    free = setup.with_threshold(max(norms) * _OUT_OF_REACH, steps)
    if free is None:
        return None
    low = setup.with_threshold(min(norms) * _LOW, steps)
    if (wrong := _first_wrong_update(free)) is not None:
        return _Update(free, wrong, setup).gradients_fault(low)
    for clipped in (low, trial):
        if clipped is None or (wrong := _first_wrong_update(clipped)) is None:
            continue
        if cause := _Update(clipped, wrong, setup).clip_fault(free):
            return cause
    if low is None or _first_wrong_update(low) is not None or _first_wrong_update(trial) is not None:
        return None
    return _Update(trial, number, setup).returned_fault()


def _first_wrong_update(trial: JudgedRun) -> int | None:
    return next((step.number for step in trial.steps if step.update and step.is_update_wrong), None)


class _Update:
    """One step's update, set against one device's gradients before the clip."""

    def __init__(self, trial: JudgedRun, number: int, setup: StepSetup) -> None:
        self.trial, self.run, self.number, self.setup = trial, trial.reference, number, setup
        self.step, self.exact = trial.steps[number], trial.reference.exact[number]
        self.max_norm, self.eps = self.run.arguments.max_norm or math.inf, self.run.arguments.eps
        self.tolerance = tolerance_of(self.run, is_read_off=True)
        self.norms = tuple(reading.norm for reading in self.step.observation.readings)
        self.got, self.right = joined(with_expected(self.step.update or (), self.exact.gradients))

    def factor(self) -> float | None:
        """Return the one factor by which the gradients were multiplied, if it accounts for the wrong update."""
        if not self.exact.norm:
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            factor = float(self.got @ self.right / (self.right @ self.right))
        is_fit = explains(self.got, factor * self.right, self.exact.coefficient * self.right, self.tolerance)
        return factor if is_fit else None

    def _is(self, value: float | None, other: float) -> bool:
        return value is not None and math.isclose(value, other, rel_tol=self.tolerance)

    def _returns(self, norm: float) -> bool:
        return all(self._is(returned, norm) for returned in self.norms)

    def _scaling(self, applied: float) -> ev.Scaling:
        return ev.Scaling(self.exact.norm, self.max_norm, self.eps, self.exact.coefficient, applied)

    def gradients_fault(self, low: JudgedRun | None) -> Cause | None:
        """Return why an update is wrong although nothing should be clipped. `low` is the run with a low threshold."""
        search = GradientSearch(self.trial, self.number, self.step.update or (), self.setup)
        factor = self.factor()
        if factor is None and length(self.got) < _VANISHING * length(self.right):
            return Cause(CauseKind.UPDATE_FACTOR, factor=float(self.got @ self.right / (self.right @ self.right)))
        if factor is None:
            return search.cause() or search.own_norms()
        if self._is(factor, self.max_norm / (self.exact.norm + self.eps)):
            return Cause(CauseKind.THRESHOLD, evidence=ev.Threshold("uncapped", self._scaling(factor)))
        if factor and (self._returns(abs(factor) * self.exact.norm) or self._clip_sees(factor, low)):
            return search.all_off_by(factor)
        return Cause(CauseKind.UPDATE_FACTOR, factor=factor)

    def _clip_sees(self, factor: float, low: JudgedRun | None) -> bool:
        """Return whether an active clip acts as it would if the gradients had this factor on them already."""
        if low is None or len(low.steps) <= self.number or not low.steps[self.number].update:
            return False
        clipped = _Update(low, self.number, self.setup)
        coefficient = reference.coefficient(abs(factor) * clipped.exact.norm, clipped.max_norm, self.eps)
        after_the_clip = factor * clipped.exact.coefficient * clipped.right
        return explains(clipped.got, factor * coefficient * clipped.right, after_the_clip, self.tolerance)

    def clip_fault(self, free: JudgedRun) -> Cause | None:
        """Return why an update is wrong although the gradients are right, as the run `free` has shown."""
        if not np.isfinite(self.got).all():
            return Cause(CauseKind.NONFINITE_SCALING, evidence=self._scaling(math.nan))
        factor, exact = self.factor(), self.exact
        if factor is None:
            return diagnose_pieces(self.run, self.step, self.setup.groups) or self._clipped_early()
        for earlier, step in reversed(list(enumerate(self.run.exact[: self.number]))):
            if step.coefficient < 1 and self._is(factor, step.coefficient):
                return Cause(
                    CauseKind.STALE, evidence=ev.EarlierNorm(self.number, earlier, step.norm, exact.norm, True)
                )
        if self._is(factor, 1):
            unclipped = Cause(CauseKind.NOT_SCALED, factor=factor / exact.coefficient, evidence=ev.UnclippedUpdate())
            return self._clips_one_step_late(free) or unclipped
        if self._is(factor, exact.coefficient**2):
            return Cause(CauseKind.SCALED_TWICE, factor=exact.coefficient, evidence=self._scaling(factor))
        if not 0 < factor < 1:
            return Cause(CauseKind.UPDATE_FACTOR, factor=factor / exact.coefficient)
        return self._other_norm(factor)

    def _clips_one_step_late(self, free: JudgedRun) -> Cause | None:
        """After an unclipped first step, the gradients are those of the run in which nothing is clipped."""
        if self.number or min(len(self.trial.steps), len(free.steps)) < 2 or not self.trial.steps[1].update:
            return None
        second = free.reference.exact[1]
        got, right = joined(with_expected(self.trial.steps[1].update, second.gradients))
        due = reference.coefficient(second.norm, self.max_norm, self.eps)
        if explains(got, self.exact.coefficient * right, due * right, self.tolerance):
            return Cause(CauseKind.STALE, evidence=ev.EarlierNorm(1, 0, self.exact.norm, second.norm, True))
        return None

    def _other_norm(self, factor: float) -> Cause:
        """Every gradient is scaled alike, as if the norm were another."""
        used, true = self.max_norm / factor - self.eps, self.exact.norm
        scale, _ = loss_scales(self.trial, self.number)
        if scale != 1 and self._is(used, scale * true):
            return Cause(CauseKind.CLIPPED_BEFORE_UNSCALE, factor=factor / self.exact.coefficient)
        is_returned = self._returns(used)
        if is_returned or set(self.norms) == {None}:
            pairs = with_expected(self.step.update or (), self.exact.gradients)
            given = [dataclasses.replace(shard, values=right) for shard, right in pairs]
            step = (given, [norm or used for norm in self.norms])
            params, p = self.step.observation.params, self.run.arguments.p
            if causes := infer_norm(params, [step], p, tolerance_of(self.run)):
                return based_on(Basis.UPDATE, causes[0])
        if is_returned:
            return Cause(CauseKind.MISCOUNTED, factor=used / true, evidence=ev.ClipsByNorm(used, true))
        evidence = ev.ClipsAsIf(used, true, self._returns(true))
        return Cause(CauseKind.THRESHOLD, factor=factor / self.exact.coefficient, evidence=evidence)

    def _clipped_early(self) -> Cause | None:
        """The unclipped gradients are right, so parts of the batch that have different weights were clipped apart."""
        fitted = GradientSearch(self.trial, self.number, self.step.update or (), self.setup).weights_of_parts()
        pairs = [(part, weight) for part, weight in fitted if part.tokens]
        if not pairs:
            return None
        by_rank = {part.rank: weight for part, weight in pairs}
        if all(math.isclose(weight, by_rank[part.rank], rel_tol=10 * self.tolerance) for part, weight in pairs):
            return Cause(CauseKind.CLIPPED_EARLY)
        return Cause(CauseKind.CLIPPED_EARLY, evidence=ev.ClipsEachMicrobatch())

    def returned_fault(self) -> Cause | None:
        """Return why the returned norm is wrong, where every update is right."""
        values, true = [norm for norm in self.norms if norm is not None], self.exact.norm
        if CheckName.NORM not in self.step.verdict.failed() or not true:
            return None
        if len(values) < len(self.norms):
            ranks = tuple(rank for rank, norm in enumerate(self.norms) if norm is None)
            return Cause(
                CauseKind.NO_NORM, ranks=ranks, evidence=ev.NoNumber(self.step.observation.readings[ranks[0]].returned)
            )
        if not self._returns(values[0]):
            is_local = all(value < true or self._is(value, true) for value in values)
            cause = Cause(
                CauseKind.LOCAL_LOGGED, factor=min(values) / true, evidence=ev.Logged(tuple(values), true, True)
            )
            return cause if is_local else None
        factor, (scale, _) = values[0] / true, loss_scales(self.trial, self.number)
        if scale != 1 and self._is(factor, scale):
            return Cause(CauseKind.SCALED_NORM, factor=scale)
        if self._is(factor, self.exact.coefficient):
            return Cause(CauseKind.OTHER_VALUE, factor=factor, evidence=ev.OtherValue("clipped-norm", values[0], true))
        if not 0 < factor < math.inf:
            return None
        divisors = [*axis_divisors(self.setup.axes), ev.Divisor("microbatches", self.setup.microbatches[0])]
        matches = matching_divisors(factor, divisors, self.tolerance)
        cause = off_by((), factor, ev.OffBy(True, matches), ())
        return dataclasses.replace(cause, kind=CauseKind.OTHER_VALUE, evidence=ev.ReturnedMultiple(matches))
