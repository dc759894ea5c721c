"""Compares a job with its reference, step by step, for as long as their weights agree."""

import math
from collections.abc import Sequence

from clipcheck.core.causes import Cause, Diagnosis
from clipcheck.core.recording_format import FIRST_STEPS, Alignment
from clipcheck.core.remarks import Reason, Why
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis import attempt
from clipcheck.diagnosis.recorded_gradients import gradient_causes, is_certain, is_common_factor, with_later
from clipcheck.judge import comparable
from clipcheck.judge.clip_history import Limit
from clipcheck.judge.joining.layouts import param_layouts
from clipcheck.judge.outlines import StepOutline
from clipcheck.judge.pair_checks import has_unusual_limit, judge_pair
from clipcheck.judge.pair_updates import check_update
from clipcheck.judge.pairs import Sensitivity, StepPair
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.judge.step_checks.findings import StepFinding


class Comparer:
    """The comparison of a job with its reference so far. It takes the job's steps in order."""

    def __init__(self, alignment: Alignment, sensitivity: Sensitivity | None, reference_limit: Limit | None) -> None:
        self._alignment, self._sensitivity, self._reference_limit = alignment, sensitivity, reference_limit
        self.verdicts: dict[int, Verdict] = {}
        self.reasons: list[Reason] = []
        """Why the runs were not compared in full."""
        self.parted: Reason | None = None
        """How the weights came to differ, if later steps could not be compared for that."""
        self.diagnosis = Diagnosis()
        """Why the gradients differ before the clip."""
        self.other_clips: list[tuple[CheckedStep, StepPair]] = []
        """The first steps in which only the comparison shows that the clip differs."""
        self.shown: StepPair | None = None
        """The first step that fails, or else the first."""
        self.of_updates: list[StepFinding] = []
        """What the comparisons of the updates found."""
        self._last: StepPair | None = None
        self._is_closed = self._has_skipped_alone = False

    def add(self, checked: CheckedStep, job: StepOutline | None, reference: StepOutline | None) -> None:
        """Compare one more step, if that is still possible. A run that made no update in it has no outline."""
        if checked.starts_apart:
            self.parted = Reason(Why.STARTS_APART)
        if self.parted or self._is_closed:
            return
        self._has_skipped_alone |= (job is None) != (reference is None)
        if job is None or reference is None or not math.isfinite(reference.true_norm):
            return
        starts_alike = self._last is None or self._alignment.is_followed
        pair = StepPair(job, reference, not starts_alike, self._sensitivity, self._reference_limit)
        if starts_alike and (reason := comparable.other_model(pair) or comparable.other_weights(pair)):
            return self._close(Reason(Why.OTHER_OVERFLOWS) if self._has_skipped_alone else reason)
        if not starts_alike and (drift := comparable.drift(pair)):
            self.parted = drift
            return
        self._compare(checked, pair)
        self._last = pair
        if job.apart.size or reference.apart.size:
            self.parted = Reason(Why.REPLICAS_PARTED)

    def _close(self, reason: Reason) -> None:
        self._is_closed = True
        self.reasons.append(reason)

    def _compare(self, checked: CheckedStep, pair: StepPair) -> None:
        verdict = judge_pair(pair)
        failed = verdict.failed()
        if (
            CheckName.PARITY in verdict.checks
            and CheckName.PARITY not in failed
            and has_unusual_limit(pair, checked.step.dtypes)
        ):
            self.reasons.append(Reason(Why.LIMIT_IN_16_BITS))
        if CheckName.SYNCED in failed:
            reason = comparable.stalled_sums(pair) or comparable.too_coarse(pair) or comparable.unseen_clip(pair)
            if reason := reason or self._explain(checked, pair):
                return self._close(reason)
        elif CheckName.PARITY in failed and not checked.verdict.failed() and len(self.other_clips) < FIRST_STEPS:
            self.other_clips.append((checked, pair))
        elif not failed and not checked.verdict.failed() and self._has_same_history(pair):
            self.of_updates += check_update(pair)
        if self.shown is None or (failed and not any(earlier.failed() for earlier in self.verdicts.values())):
            self.shown = pair
        if not self.verdicts:
            self.reasons += comparable.partly_compared(pair)
        # Once the weights differ in a bit, a step can still show a fault, but no longer how close the runs are.
        self.verdicts[pair.job.number] = verdict if failed or not pair.drift_slack else Verdict({})

    def _has_same_history(self, pair: StepPair) -> bool:
        """Return whether both optimizers have had the same gradients in every step so far."""
        has_failed = any(
            verdict.failed() for verdict in (*self.verdicts.values(), *(one.verdict for one in self.of_updates))
        )
        return not (self._has_skipped_alone or has_failed or pair.reference.is_clip_wrong)

    def _explain(self, checked: CheckedStep, pair: StepPair) -> Reason | None:
        """Keep the causes of wrong gradients, or return why the job need not be to blame for them."""
        params = list(param_layouts(checked.step).values())
        causes, error = attempt(lambda: gradient_causes(pair, self._last, params, self._alignment.unsummed))
        if not causes and not pair.job.apart.size:
            return Reason(Why.REFERENCE_REPLICAS_DIFFER)
        is_sure = all(map(is_certain, causes)) and pair.is_placed.all()
        if reason := self._doubt(causes) or (None if is_sure else comparable.other_inputs(pair)):
            return reason
        self.diagnosis = Diagnosis(tuple(with_later(self.diagnosis.causes, causes)), self.diagnosis.error or error)
        return None

    def _doubt(self, causes: Sequence[Cause]) -> Reason | None:
        """Return a reason if aligning could have brought about one of these causes."""
        alignment = self._alignment
        for cause in causes:
            if not is_certain(cause) and alignment.doubt_of_direction:
                return Reason(Why.IN_DOUBT, alignment.doubt_of_direction)
            is_doubted = math.isclose(cause.factor or 0, alignment.doubted_factor or cause.factor or 0, rel_tol=0.1)
            if is_common_factor(cause) and is_doubted and alignment.doubt_of_scale:
                return Reason(Why.IN_DOUBT, alignment.doubt_of_scale)
        return None
