"""Decides what an audit calls and compares, and what it may then claim.

A pass needs a call in which a wrong clip would have failed and, given a reference, a comparison in which wrong
gradients would have. Where the job's own gradients give neither, the clip gets stand-ins, and a comparison is a skip.
"""

import dataclasses
import math
import statistics
from collections.abc import Mapping

import torch

from clipcheck.auditing import stand_ins
from clipcheck.auditing.disagreements import as_never_summed
from clipcheck.auditing.job_layout import UNNAMED, JobLayout
from clipcheck.auditing.measuring import Measures, is_at
from clipcheck.auditing.prober import AuditedJob, JobProber
from clipcheck.auditing.request import AuditRequest, Resolved
from clipcheck.auditing.synced import Synced
from clipcheck.capture import precision
from clipcheck.core import bounds
from clipcheck.core.causes import Cause, Diagnosis
from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS
from clipcheck.core.observation import Observation
from clipcheck.core.outcome import Broken, Judged, NotJudged, Outcome
from clipcheck.core.probing import NEVER_CLIPS
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.results import AdviceRecord, ParamRecord
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis import attempt, diagnose_call, diagnose_failure
from clipcheck.diagnosis.loss_scale import diagnose_loss_scale
from clipcheck.judge.calls import judge_call, merge
from clipcheck.reports import audit_notes
from clipcheck.reports.audit_notes import cannot_judge
from clipcheck.reports.remark_text import note_words, reason_words

_USUAL_IN_A_LONG_SUM = 0.01
"""Rounding rarely takes the norm of a large fp32 tensor further than this."""
_NOTHING = Verdict({})


class Examination:
    """One audit's calls and comparisons. `run` is a collective, and leaves the same findings on every rank."""

    def __init__(self, request: AuditRequest, resolved: Resolved, layout: JobLayout, job: AuditedJob) -> None:
        self._request, self._resolved, self._layout, self._job = request, resolved, layout, job
        self.notes: list[AdviceRecord] = []
        self.norm: float | None = None
        """The true norm of the job's own gradients, if it is known."""
        self._norms: Mapping[str, float] = {}
        self._synced: Synced | None = None
        self._of_clip = self._of_reference = _NOTHING

    def run(self) -> Outcome:
        """Return what became of the audit."""
        job, request = self._job, self._request
        self.notes = []
        if any(UNNAMED in param.axes for param in job.params):
            self.notes.append(audit_notes.UNNAMED_AXIS)
        if self._layout.absences:
            return cannot_judge(self._layout.absences, request.pp_mesh is not None)
        known_scale = job.scaling.scale
        job.model.set_loss_scales(
            {name: job.scaling.at_start(param.parameter) for name, param in job.model.params.items()}
        )
        measures = job.measure()
        with torch.no_grad():
            self._synced, differing = self._compare(), measures.disagreements()
        if differing:
            if self._synced is not None:
                self._of_reference = self._synced.judge()
            return as_never_summed(differing, self._synced) or cannot_judge(differing, request.pp_mesh is not None)
        expected = job.expected(measures, float(request.max_norm))
        self.norm, self._norms = expected.norm, measures.norms
        self._add_notes(measures, expected)
        outcome: Outcome = Judged(_NOTHING, None)
        if self._resolved.clipper is not None:
            prober = JobProber(job, lambda: measures, request.max_norm)
            call = self._observe(prober)
            if any(job.channel.gather(job.scaling.scale != known_scale, bool)):
                return self.run()  # the clip has shown that the gradients carry a loss scale
            outcome = self._judge(call, prober, measures)
            is_telling = stand_ins.tries_scaling(expected) and all(measures.norms.values())
            if isinstance(outcome, Judged) and not outcome.verdict.failed() and not is_telling:
                outcome = self._on_stand_ins(outcome, measures, expected)
        if isinstance(outcome, Judged):
            self._of_clip = outcome.verdict
        return outcome if self._synced is None else self._with_reference(outcome, self._synced, expected)

    def _compare(self) -> Synced | None:
        job, counterparts = self._job, self._resolved.counterparts
        if counterparts is None:
            return None
        dtypes = precision.declared_dtypes(self._resolved.found.modules)
        for device in {param.device for param in job.model.params.values()}:
            dtypes |= precision.product_dtypes(self._resolved.found.modules, device)
        return Synced(job.channel, job.params, job.model, counterparts, dtypes, self._request.rtol)

    def _add_notes(self, measures: Measures, expected: Expected) -> None:
        if measures.loss_scale != 1:
            self.notes.append(audit_notes.loss_scale(measures.loss_scale, self._resolved.scaler is not None))
        if is_at(expected.norm, float(self._request.max_norm), expected):
            self.notes.append(audit_notes.AT_MAX_NORM)
        if self._resolved.clipper is None:
            self.notes.append(audit_notes.NO_CLIP)
            return
        if measures.unequal_copies and math.isfinite(expected.norm):
            self.notes.append(audit_notes.UNEQUAL_COPIES)

    def _observe(self, prober: JobProber) -> Observation | RanksFailed:
        try:
            return prober.observe()
        except RanksFailed as failure:
            return failure

    def _judge(self, call: Observation | RanksFailed, prober: JobProber, measures: Measures) -> Outcome:
        if isinstance(call, RanksFailed):
            return Broken(call, attempt(lambda: diagnose_failure(call, self._job.params)))
        verdict = judge_call(call)
        if measures.unequal_copies:
            checks = dict(verdict.checks)
            checks.pop(CheckName.RANKS_AGREE, None)
            verdict = dataclasses.replace(verdict, checks=checks)
        if verdict.failed():
            return Judged(verdict, call, attempt(lambda: self._diagnose(call, verdict, prober, measures)))
        if reason := _why_only_within_the_worst_case(call, verdict):
            return _skipped(reason)
        return Judged(verdict, call)

    def _diagnose(self, call: Observation, verdict: Verdict, prober: JobProber, measures: Measures) -> list[Cause]:
        def without_clipping() -> Verdict:
            return judge_call(JobProber(self._job, lambda: measures, NEVER_CLIPS).observe())

        causes = diagnose_loss_scale(call, verdict, measures.loss_scale, without_clipping)
        return causes or diagnose_call(call, verdict, prober)

    def _on_stand_ins(self, first: Judged, own_measures: Measures, own_expected: Expected) -> Outcome:
        """Judge a second call. The result shows it only if it fails."""
        job, request = self._job, self._request
        job.model.load()
        with torch.no_grad():
            if unlike := stand_ins.unlike_weights(job, own_measures):
                return cannot_judge(unlike, request.pp_mesh is not None)
        max_norm = stand_ins.threshold(request.max_norm)
        job.model.use_stand_ins(stand_ins.make_stand_ins(job, float(max_norm)))
        measures = job.measure()
        if not stand_ins.tries_scaling(job.expected(measures, float(max_norm))):
            return _skipped(Reason(Why.NOT_CLIPPABLE))
        self.notes.append(audit_notes.stand_ins(own_expected, own_measures.norms, float(max_norm)))
        prober = JobProber(job, lambda: measures, max_norm)
        second = self._judge(self._observe(prober), prober, measures)
        if not isinstance(second, Judged):
            return second
        verdict, _ = merge([first.verdict, second.verdict], "call")
        if verdict.failed():
            return dataclasses.replace(second, verdict=verdict)
        return dataclasses.replace(first, verdict=dataclasses.replace(verdict, coefficients=first.verdict.coefficients))

    def _with_reference(self, outcome: Outcome, synced: Synced, expected: Expected) -> Outcome:
        """Add the check `synced`. If it fails, its causes come before the clip's."""
        factor, obstacle = 1.0, _why_incomparable(synced, expected)
        if not obstacle:
            if synced.judge().wrong and (obstacle := _why_already_clipped(synced, expected)):
                factor = _typical_factor(synced)
            self._of_reference = synced.judge(factor)
            if self._request.rtol is None and synced.precision.is_reduced:
                self.notes.append(audit_notes.sixteen_bits(synced.precision.dtype, synced.rtol))
        compared = self._of_reference
        if isinstance(outcome, NotJudged) and compared.wrong:
            outcome = Judged(_NOTHING, None)
        if not isinstance(outcome, Judged):
            return outcome
        if obstacle and not compared.wrong:
            if outcome.verdict.failed():
                return outcome
            return _skipped(obstacle, *([Note(Noted.CLIP_PASSED)] if outcome.verdict.checks else []))
        verdict = dataclasses.replace(outcome.verdict, checks={**outcome.verdict.checks, **compared.checks})
        if not compared.wrong:
            return dataclasses.replace(outcome, verdict=verdict)
        causes, error = attempt(lambda: synced.diagnose(factor, self._layout.axis_sizes))
        diagnosis = Diagnosis((*causes, *outcome.diagnosis.causes), error + outcome.diagnosis.error)
        return dataclasses.replace(outcome, verdict=verdict, diagnosis=diagnosis)

    def figures(self) -> list[ParamRecord]:
        """Return what is known of every parameter: those at fault, the worst first, then the others in their order."""
        clip, reference, records = self._of_clip, self._of_reference, []
        factors = self._synced.factors if self._synced else {}
        for param in self._job.params:
            # As in every result, `error`, `ranks` and `factor` are those of the first check that the parameter fails.
            shown = reference if param.name in reference.wrong or not clip.params else clip
            wrong = shown.wrong.get(param.name, {})
            record = ParamRecord(
                name=param.name,
                placement=str(param.placement),
                error=shown.params.get(param.name),
                ranks=list(wrong),
                factor=next(iter(wrong.values()), None),
                norm=self._norms.get(param.name),
                reference_error=reference.params.get(param.name),
                reference_factor=factors.get(param.name),
            )
            records.append(record)
        return sorted(records, key=lambda record: -(record.error or 0.0) if record.ranks else math.inf)


def _skipped(reason: Reason, *notes: Note) -> NotJudged:
    return NotJudged("skip", " ".join([*reason_words(reason), *map(note_words, notes)]))


def _typical_factor(synced: Synced) -> float:
    return statistics.median(synced.factors.values() or [1.0])


def _why_incomparable(synced: Synced, expected: Expected) -> Reason | None:
    if not math.isfinite(expected.norm):
        return Reason(Why.NOT_FINITE)
    if not math.isfinite(synced.reference_norm):
        return Reason(Why.REFERENCE_NOT_FINITE)
    return Reason(Why.ALL_ZERO) if expected.norm == synced.reference_norm == 0 else None


def _why_already_clipped(synced: Synced, expected: Expected) -> Reason | None:
    """Gradients are taken as clipped if one side is smaller all through, and its norm is at a threshold."""
    factor = _typical_factor(synced)
    if factor <= 0 or abs(factor - 1) <= synced.precision.norm_rtol:
        return None
    whose, norm = ("job", expected.norm) if factor < 1 else ("reference", expected.norm / factor)
    thresholds = [expected.max_norm or 0.0]
    if expected.bounds.coefficient < 1e-4:  # then a norm of one digit is no chance, whatever max_norm is
        thresholds.append(float(f"{norm:.1g}"))
    if not any(is_at(norm, threshold, expected) for threshold in thresholds):
        return None
    return Reason(Why.ALREADY_CLIPPED, job=whose, numbers=(norm, min(factor, 1 / factor)))


def _why_only_within_the_worst_case(call: Observation, verdict: Verdict) -> Reason | None:
    """The bound grows with the ranks and with the length of a sum, until a fault fits into it. Rounding rarely does."""
    roundoff = FORMATS[call.expected.dtype].roundoff
    for name, roundings in ((CheckName.NORM, 0), (CheckName.COEFFICIENT, bounds.COEFFICIENT + bounds.APPLYING)):
        error = (verdict.checks[name].error or 0.0) if name in verdict.checks else 0.0
        epsilon = call.expected.eps / call.expected.norm if roundings and call.expected.norm else 0.0
        if error > max((bounds.USUAL + roundings) * roundoff, _USUAL_IN_A_LONG_SUM) + epsilon:
            return Reason(Why.ONLY_WITHIN_WORST_CASE, quoted=name, numbers=(error,))
    return None
