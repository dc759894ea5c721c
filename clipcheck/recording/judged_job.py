"""Takes every step of a recording through the checks, by itself and against a reference, and then the diagnosis."""

import dataclasses
import functools
import math

from clipcheck.core.causes import Cause, CauseKind, Diagnosis
from clipcheck.core.evidence import Quoted
from clipcheck.core.floats import furthest
from clipcheck.core.recording_format import FIRST_STEPS, Alignment
from clipcheck.core.recordings import Recording
from clipcheck.core.remarks import Reason
from clipcheck.core.results import StepRecord
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import attempt, recorded_clips
from clipcheck.diagnosis.recorded_steps import step_causes
from clipcheck.judge.calls import merge
from clipcheck.judge.clip_history import ClipHistory
from clipcheck.judge.comparable import sensitivity_of
from clipcheck.judge.coverage import clips, recordings
from clipcheck.judge.joining.clippings import Clipping
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.steps import RecordedStep, Rounding
from clipcheck.judge.outlines import StepOutline, outline_of
from clipcheck.judge.pairs import Sensitivity, StepPair
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.recording import folders
from clipcheck.recording.comparing import Comparer
from clipcheck.recording.reading import read_recording


class JudgedJob:
    """A recording with its verdict. Making one judges it, a step at a time, and keeps only what is shown.

    A probe has a reference only for its names, and for what may be left out of the clip.
    """

    def __init__(
        self,
        recording: Recording,
        reference: "JudgedJob | None" = None,
        is_reference: bool = False,
        alignment: Alignment | None = None,
        is_probe: bool = False,
    ) -> None:
        self.recording, self.reference, self.is_reference = recording, reference, is_reference
        self.alignment, self.is_probe = alignment or Alignment(()), is_probe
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
        self.has_gradients = self.has_judged_a_clip = False
        self.reasons_of_steps: dict[Reason, None] = {}
        self.first_gradients: dict[str, float] = {}
        """The first step in which each gradient is not all zeros, or infinity."""
        self.comparer: Comparer | None = None
        self.shown: CheckedStep | None = None
        """The first step that fails by itself, or else the first that was not skipped."""
        self._outlines: dict[int, StepOutline] = {}
        self._other_failure: CheckedStep | None = None
        self._wrong_clippings: list[Clipping] = []
        self._off_in_32_bits: list[Clipping] = []
        reference, numbers = self.reference, self.recording.steps
        if numbers and reference is not None and reference.verdicts and not self.is_probe:
            self.comparer = Comparer(self.alignment, reference.sensitivity, reference.clip.limit)
        for number in numbers:
            checked = self._checked_step(number)
            outline = None if checked.step.skipping else outline_of(checked)
            self._keep_verdict(checked)
            if outline is not None:
                self._keep_update(checked, outline)
            if self.comparer is not None and reference is not None:
                self.comparer.add(checked, outline, reference.outline(number))

    def _checked_step(self, number: int) -> CheckedStep:
        unclipped = None
        if self.reference is not None and (theirs := self.reference.first_outline) is not None:
            unclipped = {
                index for index, param in enumerate(self.model.params) if param.counterpart in theirs.unclipped
            }
        return CheckedStep(RecordedStep(self.model, number, self.shown is None, unclipped, self._rounding))

    def _keep_verdict(self, checked: CheckedStep) -> None:
        self.verdicts[checked.step.number] = checked.verdict
        if checked.verdict.failed():
            if self.shown is None or not self.shown.verdict.failed():
                self.shown = checked
        elif self.shown is None and not checked.step.skipping:
            self.shown = checked
        if self._other_failure is None and checked.other_failures:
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

    @property
    def probe(self) -> "JudgedJob | None":
        """The step in which its clip had to act, if it has one."""
        return self.further_run(folders.PROBED)

    def further_run(self, name: str) -> "JudgedJob | None":
        """Return the run that `parity` has left in a folder of this name, if it has."""
        if name not in self._further_runs:
            self._further_runs[name] = self._judge_further_run(name)
        return self._further_runs[name]

    def _judge_further_run(self, name: str) -> "JudgedJob | None":
        folder = self.recording.folder / name
        if not folders.launches(folder):
            return None
        recording = read_recording(folder, self.recording.name)
        if self.reference is None or not folders.launches(folder / folders.FOLLOWING):
            return JudgedJob(recording, self.reference, is_probe=True)
        following = read_recording(folder / folders.FOLLOWING, self.reference.recording.name)
        alignment = dataclasses.replace(self.alignment, is_followed=False)
        return JudgedJob(recording, JudgedJob(following, is_reference=True), alignment=alignment)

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
        probed = self.probe.verdict if self.probe else Verdict({})
        for name in probed.failed():
            if checks.get(name, Check()).grade != OUTSIDE:
                checks[name] = dataclasses.replace(
                    probed.checks[name], message=f"with a larger loss, {probed.checks[name].message}"
                )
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
        if self.comparer is not None:
            parts.append(self.comparer.diagnosis)
        if self._wrong_clippings:
            parts.append(attempt(functools.partial(recorded_clips.clip_causes, self._wrong_clippings)))
        elif self.comparer is not None and self.comparer.other_clips:
            parts.append(attempt(functools.partial(recorded_clips.other_clip_causes, self.comparer.other_clips)))
        causes = [cause for part in parts for cause in part.causes]
        if self.probe is not None and self.probe.verdict.failed():
            parts.append(self.probe.diagnosis)
            kinds = {cause.kind for cause in causes}
            causes += [cause for cause in self.probe.diagnosis.causes if cause.kind not in kinds]
        return Diagnosis(tuple(causes), "".join(part.error for part in parts))
