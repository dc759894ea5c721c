"""Takes every step of a recording through the checks, by itself and against a reference, and then the diagnosis."""

import dataclasses
import functools
import math

from clipcheck.core.causes import Cause, CauseKind, Diagnosis
from clipcheck.core.evidence import Quoted
from clipcheck.core.floats import furthest
from clipcheck.core.recording_format import FIRST_STEPS, Alignment
from clipcheck.core.recordings import Recording
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.results import StepRecord
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import attempt, recorded_clips
from clipcheck.diagnosis.recorded_layers import with_missing_collective
from clipcheck.diagnosis.recorded_steps import completed, first_of_each, step_causes, with_comparison
from clipcheck.judge.calls import merge
from clipcheck.judge.clip_history import ClipHistory
from clipcheck.judge.comparable import sensitivity_of
from clipcheck.judge.coverage import clips, recordings
from clipcheck.judge.joining.clippings import Clipping
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.steps import RecordedStep, Rounding
from clipcheck.judge.layout_checks import check_thresholds, check_totals
from clipcheck.judge.outlines import StepOutline, outline_of
from clipcheck.judge.pairs import Sensitivity, StepPair
from clipcheck.judge.run_checks import RUN_CHECKS, Run
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.judge.step_checks.findings import StepFinding
from clipcheck.judge.tallies import StepTally, tally_of
from clipcheck.recording import folders
from clipcheck.recording.comparing import Comparer
from clipcheck.recording.reading import read_recording


class JudgedJob:
    """A recording with its verdict. Making one judges it, a step at a time, and keeps only what is shown."""

    def __init__(
        self,
        recording: Recording,
        reference: "JudgedJob | None" = None,
        is_reference: bool = False,
        alignment: Alignment | None = None,
        is_compared: bool = True,
        as_typed: "JudgedJob | None" = None,
    ) -> None:
        """Unless it `is_compared`, the reference only gives it names, and says what may be left out of the clip.

        `as_typed` is the reference's own run, where `reference` is one that followed the job.
        """
        self.recording, self.reference, self.is_reference = recording, reference, is_reference
        self.alignment, self._is_compared = alignment or Alignment(()), is_compared
        self.as_typed = as_typed or reference
        self._further_runs: dict[str, JudgedJob | None] = {}
        self._judge_steps("usual")
        if not self._wrong_clippings and recorded_clips.miscounts_in_32_bits(self._off_in_32_bits):
            self._judge_steps("none")

    def _judge_steps(self, rounding: Rounding) -> None:
        self._rounding = rounding
        self.clip = ClipHistory()
        self.verdicts: dict[int, Verdict] = {}
        self.steps: dict[int, StepRecord] = {}
        """The norms of each step that made an update."""
        self.tallies: list[StepTally] = []
        self._findings: list[tuple[int, StepFinding]] = []
        """Those of its steps that have a cause, a reason or a note, each with the step's number."""
        self.has_gradients = self.has_judged_a_clip = False
        self.reasons_of_steps: dict[Reason, None] = {}
        self.first_gradients: dict[str, float] = {}
        """The first step in which each gradient is not all zeros, or infinity."""
        self.comparer: Comparer | None = None
        self.shown: CheckedStep | None = None
        """The first step that fails by itself, or else the first that was not skipped."""
        self.probe: CheckedStep | None = None
        self._probe_tally: StepTally | None = None
        self._is_out_of_step = False
        """Whether only some ranks skipped a step. Their later steps do not correspond, and are not judged."""
        self._outlines: dict[int, StepOutline] = {}
        self._other_failure: CheckedStep | None = None
        self._wrong_clippings: list[Clipping] = []
        self._off_in_32_bits: list[Clipping] = []
        reference, numbers = self.reference, self.recording.steps
        if numbers and reference is not None and reference.verdicts and self._is_compared:
            self.comparer = Comparer(self.alignment, reference.sensitivity, reference.clip.limit)
        for number in numbers:
            checked = self._checked_step(number)
            outline = None if checked.step.skipping else outline_of(checked)
            self._keep_verdict(checked)
            if outline is not None:
                self._keep_update(checked, outline)
            if self.comparer is not None and reference is not None:
                self.comparer.add(checked, outline, reference.outline(number))
            if checked.step.skipping and checked.verdict.failed():
                self._is_out_of_step = True
                return
        self._judge_probe()

    def _judge_probe(self) -> None:
        """A job that ended before its probe has had it in a further run."""
        if (number := self.recording.probe_step) is not None:
            self.probe = self._checked_step(number)
        elif (further := self.further_run(folders.PROBED)) is not None:
            self.probe = further.probe
        if self.probe is None or not math.isfinite(math.hypot(*self.probe.step.before.wholes.norm)):
            self.probe = None
            return
        self._probe_tally = tally_of(self.probe, outline_of(self.probe))
        self.clip.add_probe(self.probe, self.clip.largest_norm)
        self.has_judged_a_clip |= bool(self.probe.clippings)
        for reason in clips.of_step(self.probe, self.is_reference or self.reference is not None):
            if reason not in self.reasons_of_steps:
                self.reasons_of_steps[Reason(Why.IN_PROBE, reason)] = None
        if self.probe.wrong_clipping and len(self._wrong_clippings) < FIRST_STEPS:
            self._wrong_clippings.append(self.probe.wrong_clipping)

    def _checked_step(self, number: int) -> CheckedStep:
        unclipped = None
        if self.reference is not None and (theirs := self.reference.first_outline) is not None:
            unclipped = {
                index for index, param in enumerate(self.model.params) if param.counterpart in theirs.unclipped
            }
        return CheckedStep(RecordedStep(self.model, number, self.shown is None, unclipped, self._rounding))

    def _keep_verdict(self, checked: CheckedStep) -> None:
        self.verdicts[checked.step.number] = checked.verdict
        for finding in checked.findings:
            if finding.cause or finding.reason or finding.note:
                self._findings.append((checked.step.number, finding))
        if checked.verdict.failed():
            if self.shown is None or not self.shown.verdict.failed():
                self.shown = checked
        elif self.shown is None and not checked.step.skipping:
            self.shown = checked
        if self._other_failure is None and any(finding.cause is None for finding in checked.other_failures):
            self._other_failure = checked
        if checked.wrong_clipping and len(self._wrong_clippings) < FIRST_STEPS:
            self._wrong_clippings.append(checked.wrong_clipping)

    def _keep_update(self, checked: CheckedStep, outline: StepOutline) -> None:
        number = outline.number
        if len(self._outlines) < FIRST_STEPS:
            self._outlines[number] = outline
        norm = next((norm for norm in outline.norms if norm is not None), outline.true_norm)
        theirs = self.reference.steps.get(number) if self.reference else None
        logged, due_norm = furthest(outline.logged, norm), theirs.norm if theirs else None
        self.steps[number] = StepRecord(number=number, norm=norm, logged=logged, due_norm=due_norm)

        self.tallies.append(tally_of(checked, outline))
        self.has_gradients |= 0 < math.hypot(*outline.consumed.norm) < math.inf
        self.has_judged_a_clip |= bool(checked.clippings)
        self.clip.add(checked, outline.clipped_norm)
        self.reasons_of_steps |= dict.fromkeys(clips.of_step(checked, self.is_reference or self.reference is not None))
        off = next(filter(recorded_clips.is_clearly_off_in_32_bits, checked.clippings), None)
        if off and len(self._off_in_32_bits) < FIRST_STEPS:
            self._off_in_32_bits.append(off)
        exists = outline.before.exists
        for name, size in zip(self.model.names(exists), outline.before.norm[exists].tolist(), strict=True):
            self.first_gradients[name] = min(self.first_gradients.get(name, math.inf), number if size else math.inf)

    @functools.cached_property
    def model(self) -> JobModel:
        """The job's model, under the reference's names."""
        return JobModel(self.recording, self.reference.model if self.reference and self.reference.verdicts else None)

    @property
    def always_zero(self) -> tuple[str, ...]:
        """The parameters whose gradients, in the reference too, were all zeros in every step that was judged."""
        if self.comparer is None or self.reference is None:
            return tuple(name for name, first in self.first_gradients.items() if first == math.inf)
        last = max(self.comparer.verdicts, default=math.inf)
        in_reference = self.reference.first_gradients.items()
        return tuple(name for name, first in in_reference if min(first, self.first_gradients.get(name, first)) > last)

    def further_run(self, name: str) -> "JudgedJob | None":
        """Return the run that `check` or `parity` has left in a folder of this name, if it has."""
        if name not in self._further_runs:
            self._further_runs[name] = self._judge_further_run(name)
        return self._further_runs[name]

    def _judge_further_run(self, name: str) -> "JudgedJob | None":
        folder = self.recording.folder / name
        if not folders.launches(folder):
            return None
        return JudgedJob(read_recording(folder, self.recording.name), self.reference, is_compared=False)

    @functools.cached_property
    def uninitialised(self) -> Reason | None:
        """Why it cannot be judged, if it starts from weights that were never set."""
        first = self.first_outline
        if first is None or math.isfinite(first.true_norm):
            return None
        return recordings.uninitialised(first.weights, self.model)

    @property
    def has_unusable_weights(self) -> bool:
        """Whether it starts from weights that no reference could follow: NaN, or replicas that differ."""
        return self.uninitialised is not None or (self.shown is not None and self.shown.starts_apart)

    def pairs(self) -> list[StepPair]:
        """Return each step in which both it and its reference made an update."""
        pairs: list[StepPair] = []
        for number in self.steps:
            ours, theirs = self.outline(number), self.reference.outline(number) if self.reference else None
            if ours is not None and theirs is not None:
                pairs.append(StepPair(ours, theirs, is_later=bool(pairs)))
        return pairs

    def show(self, number: int) -> None:
        """Show another step, unless the job fails. The reference shows the one at which another job does."""
        if number in self.steps and self.shown and number != self.shown.step.number and not self.verdict.failed():
            self.shown = self._checked_step(number)

    @property
    def first_outline(self) -> StepOutline | None:
        """The outline of the first step that made an update."""
        return next(iter(self._outlines.values()), None)

    def outline(self, number: int) -> StepOutline | None:
        """Return the outline of a step, or None if it was not recorded or made no update."""
        if number not in self.steps:
            return None
        return self._outlines.get(number) or outline_of(self._checked_step(number))

    @functools.cached_property
    def sensitivity(self) -> Sensitivity | None:
        """What the run from nudged weights shows, if the recording has one that is comparable with it."""
        folder, first = self.recording.folder / folders.NUDGED, self.first_outline
        if first is None or not folders.launches(folder):
            return None
        nudged = read_recording(folder)
        if first.number not in nudged.steps:
            return None
        step = RecordedStep(JobModel(nudged, self.model), first.number)
        return None if step.skipping else sensitivity_of(StepPair(outline_of(CheckedStep(step)), first))

    @functools.cached_property
    def _with_dropout(self) -> Check:
        """The check on its replicas in the run with dropout on, if it has one."""
        run = self.further_run(folders.WITH_DROPOUT)
        check = run.verdict.checks.get(CheckName.REPLICAS_AGREE, Check()) if run else Check()
        return dataclasses.replace(check, message=f"with dropout on, {check.message}")

    @functools.cached_property
    def _findings_of_run(self) -> list[StepFinding]:
        """What only several steps show, by themselves or beside the reference's."""
        if not self.tallies or self._is_out_of_step:
            return []
        run = Run(self.model, self.tallies, self._probe_tally)
        findings = [finding for check in RUN_CHECKS for finding in check(run)]
        if self.comparer is None or self.as_typed is None:
            return findings
        findings += self.comparer.of_updates
        has_failed = any(verdict.failed() for verdict in (*self.verdicts.values(), *self.comparer.verdicts.values()))
        if not has_failed and not self.comparer.verdicts:
            findings += check_totals(self.tallies, self.as_typed.tallies)
        if not has_failed and not self._wrong_clippings and not self.as_typed.verdict.failed():
            findings += check_thresholds(self.clip, self.as_typed.clip)
        return findings

    @property
    def notes(self) -> list[Note]:
        """What its checks saw that fails nothing: the first note of each kind."""
        notes: dict[Noted, Note] = {}
        for finding in (*(finding for _, finding in self._findings), *self._findings_of_run):
            if finding.note is not None:
                notes.setdefault(finding.note.kind, finding.note)
        return list(notes.values())

    @property
    def reasons_of_one_run(self) -> list[Reason]:
        """Why its steps cannot be shown right without a reference: the first reason of each kind."""
        compared = self.comparer.verdicts if self.comparer else {}
        reasons: dict[Why, Reason] = {}
        for number, finding in self._findings:
            if finding.reason is not None and number not in compared:
                reasons.setdefault(finding.reason.why, finding.reason)
        if self.tallies and not compared and all(tally.has_discarded for tally in self.tallies):
            reasons[Why.ALWAYS_DISCARDS] = Reason(Why.ALWAYS_DISCARDS, steps=tuple(self.steps))
        return list(reasons.values())

    @functools.cached_property
    def verdict(self) -> Verdict:
        """The worst result of each check over all the steps."""
        compared, verdicts = self.comparer.verdicts if self.comparer else {}, []
        for number, alone in self.verdicts.items():
            verdicts.append(
                dataclasses.replace(alone, checks={**alone.checks, **compared.get(number, Verdict({})).checks})
            )
        merged = merge(verdicts, "step", list(self.verdicts))[0] if verdicts else Verdict({})
        checks = dict(merged.checks)
        if self._with_dropout.grade == OUTSIDE:
            checks[CheckName.REPLICAS_AGREE] = self._with_dropout
        probed = self.probe.verdict.checks if self.probe else {}
        in_probe = {
            name: dataclasses.replace(check, message=f"in the probe, {check.message}") for name, check in probed.items()
        }
        for further in (in_probe, *(finding.verdict.checks for finding in self._findings_of_run)):
            for name, check in further.items():
                if name not in checks or (check.grade == OUTSIDE and checks[name].grade != OUTSIDE):
                    checks[name] = check
        return dataclasses.replace(merged, checks=checks)

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        """Every cause, in the order in which a step works."""
        parts = []
        if (check := self._with_dropout).grade == OUTSIDE:
            quoted = Quoted(CheckName.REPLICAS_AGREE, check.message)
            parts.append(Diagnosis((Cause(CauseKind.DROPOUT_DIFFERS, ranks=check.ranks, evidence=quoted),)))
        if self._other_failure is not None:
            parts.append(attempt(functools.partial(step_causes, self._other_failure)))
        parts.append(attempt(self._causes_before_the_clip))
        if self._wrong_clippings:
            parts.append(attempt(functools.partial(recorded_clips.clip_causes, self._wrong_clippings)))
        elif self.comparer is not None and self.comparer.other_clips:
            parts.append(attempt(functools.partial(recorded_clips.other_clip_causes, self.comparer.other_clips)))
        if self.probe is not None and not any(part.causes for part in parts) and self.probe.other_failures:
            parts.append(attempt(functools.partial(step_causes, self.probe)))
        errors = [part.error for part in parts] + ([self.comparer.diagnosis.error] if self.comparer else [])
        causes = [cause for part in parts for cause in part.causes]
        folded = attempt(functools.partial(self._with_missing_collective, causes))
        return Diagnosis(folded.causes or tuple(causes), "".join([*errors, folded.error]))

    def _with_missing_collective(self, causes: list[Cause]) -> list[Cause]:
        if self.shown is None or self.shown.step.skipping:
            return causes
        pair = self.comparer.shown if self.comparer else None
        is_compared = pair is not None and pair.job.number == self.shown.step.number
        return with_missing_collective(causes, self.shown.step, pair if is_compared else None)

    def _causes_before_the_clip(self) -> list[Cause]:
        findings = [*(finding for _, finding in self._findings), *self._findings_of_run]
        findings += self.probe.findings if self.probe and not self._other_failure else []
        own = [finding.cause for finding in findings if finding.cause is not None]
        compared = self.comparer.diagnosis.causes if self.comparer else ()
        if self.shown is None:
            return list(compared)
        return with_comparison([completed(cause, self.shown.step) for cause in first_of_each(own)], compared)
