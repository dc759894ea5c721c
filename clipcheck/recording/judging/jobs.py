"""Judges every step of a recording, by itself and against a reference."""

import dataclasses
import functools
import math

import numpy as np

from clipcheck.core.causes import Cause, CauseKind, Diagnosis
from clipcheck.core.evidence import Quoted
from clipcheck.core.floats import furthest
from clipcheck.core.results import StepRecord
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.diagnosis import attempt
from clipcheck.diagnosis.calls import CLIP_CHECKS
from clipcheck.judge.calls import merge
from clipcheck.recording import folders
from clipcheck.recording.judging import clip_gaps, comparable, gaps
from clipcheck.recording.judging.acting import ClipHistory
from clipcheck.recording.judging.alone import JudgedStep
from clipcheck.recording.judging.clip_causes import clip_causes, is_clearly_off_in_32_bits, miscounts_in_32_bits
from clipcheck.recording.judging.clippings import Clipping, Rounding
from clipcheck.recording.judging.comparing import Comparer
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.outlines import Outline, outline_of
from clipcheck.recording.judging.pairs import Measured, Pair
from clipcheck.recording.judging.steps import Step
from clipcheck.recording.reading import Recording, read_recording
from clipcheck.recording.records import FIRST_STEPS, Alignment, Gap


class JudgedJob:
    """Making one judges the recording. Steps are read one at a time, and only what is shown is kept.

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
        self._steps = recording.steps
        self._further_runs: dict[str, JudgedJob | None] = {}
        self._judge_steps("usual")
        if not self._clip_failures and miscounts_in_32_bits(self._off_in_32_bits):
            self._judge_steps("none")

    def _judge_steps(self, rounding: Rounding) -> None:
        self._rounding = rounding
        self.clip = ClipHistory()
        self.verdicts: dict[int, Verdict] = {}
        self.true_norms: dict[int, float] = {}
        self.steps: dict[int, StepRecord] = {}
        """The norms of each step that made an update."""
        self.clipped_steps: list[int] = []
        """The steps in which a clip was judged."""
        self.comparer: Comparer | None = None
        self.shown: JudgedStep | None = None
        """The first step that fails by itself, or else the first that was not skipped."""
        self._outlines: dict[int, Outline] = {}
        self._other_failure: JudgedStep | None = None
        self._clip_failures: list[Clipping] = []
        self._off_in_32_bits: list[Clipping] = []
        self.gaps_of_steps: dict[Gap, None] = {}
        self._has_gradient: dict[str, bool] = {}
        reference = self.reference
        if self._steps and reference is not None and reference.verdicts and not self.is_probe:
            self.comparer = Comparer(reference.outline, reference.measured, self.alignment, reference.clip.limit)
        for number in self._steps:
            judged = self._judged_step(number)
            self._keep(judged)
            if self.comparer is not None:
                self.comparer.add(judged)

    @functools.cached_property
    def model(self) -> Model:
        """The job's model, under the reference's names."""
        return Model(self.recording, self.reference.model if self.reference and self.reference.verdicts else None)

    @property
    def always_zero(self) -> list[str]:
        """The parameters whose gradients were all zeros in every step that was judged."""
        if self.comparer is not None:
            return self.comparer.always_zero
        return [name for name, has_gradient in self._has_gradient.items() if not has_gradient]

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
    def uninitialised(self) -> Gap | None:
        """The gap, if it starts from weights that were never set."""
        first = self.first_outline
        if first is None or math.isfinite(first.true_norm):
            return None
        return gaps.uninitialised(first.weights, self.model)

    @property
    def has_unusable_weights(self) -> bool:
        """Whether it starts from weights that no reference could follow: NaN, or copies that differ."""
        return self.uninitialised is not None or (self.shown is not None and self.shown.starts_apart)

    def pairs(self) -> list[Pair]:
        """Return each step in which both it and its reference made an update."""
        found: list[Pair] = []
        for number in self.steps:
            own, theirs = self.outline(number), self.reference.outline(number) if self.reference else None
            if own is not None and theirs is not None:
                found.append(Pair(own, theirs, is_later=bool(found)))
        return found

    @functools.cached_property
    def _with_dropout(self) -> Check:
        """The check on its copies in the run with dropout on, if it has one."""
        run = self.further_run(folders.WITH_DROPOUT)
        check = run.verdict.checks.get(CheckName.REPLICAS_AGREE, Check()) if run else Check()
        return dataclasses.replace(check, message=f"with dropout on, {check.message}")

    def _judged_step(self, number: int) -> JudgedStep:
        unclipped: frozenset[int] | None = None
        if self.reference is not None and (theirs := self.reference.first_outline) is not None:
            params = enumerate(self.model.params)
            unclipped = frozenset(own for own, param in params if param.counterpart in theirs.unclipped)
        return JudgedStep(Step(self.model, number), unclipped, self.shown is None, self._rounding)

    def _keep(self, judged: JudgedStep) -> None:
        number, failed = judged.step.number, judged.verdict.failed()
        self.verdicts[number] = judged.verdict
        if not judged.step.skipping:
            self.true_norms[number] = math.hypot(*judged.step.consumed.wholes.norm)
            outline = outline_of(judged)
            self.steps[number] = self._step_record(outline)
            self._note_coverage(judged)
            if len(self._outlines) < FIRST_STEPS:
                self._outlines[number] = outline
        if judged.clippings:
            self.clipped_steps.append(number)
        if (failed or not judged.step.skipping) and (
            self.shown is None or (failed and not self.shown.verdict.failed())
        ):
            self.shown = judged
        if self._other_failure is None and judged.fails_outside_the_clip:
            self._other_failure = judged
        wrong = [each.clipping for each in judged.clippings if CLIP_CHECKS.intersection(each.verdict.failed())]
        self._clip_failures = [*self._clip_failures, *wrong[:1]][:FIRST_STEPS]

    def _note_coverage(self, judged: JudgedStep) -> None:
        self.clip.add(judged)
        self.gaps_of_steps |= dict.fromkeys(clip_gaps.of_step(judged, self.is_reference or self.reference is not None))
        off = [each.clipping for each in judged.clippings if is_clearly_off_in_32_bits(each.clipping)]
        self._off_in_32_bits = [*self._off_in_32_bits, *off[:1]][:FIRST_STEPS]
        wholes = judged.step.before.wholes
        for name, norm in zip(self.model.names(wholes.exists), wholes.norm[wholes.exists].tolist(), strict=True):
            self._has_gradient[name] = self._has_gradient.get(name, False) or norm != 0

    def _step_record(self, outline: Outline) -> StepRecord:
        """A job that shows no norm gets that of its gradients."""
        norm = next((norm for norm in outline.norms if norm is not None), outline.true_norm)
        theirs = self.reference.steps.get(outline.number) if self.reference else None
        logged = furthest(outline.logged, norm)
        return StepRecord(number=outline.number, norm=norm, logged=logged, due_norm=theirs.norm if theirs else None)

    def show(self, number: int) -> None:
        """Show another step, unless the job fails. The reference shows the one at which another job does."""
        if number in self.true_norms and self.shown and number != self.shown.step.number and not self.verdict.failed():
            self.shown = self._judged_step(number)

    @property
    def first_outline(self) -> Outline | None:
        """The outline of the first step that made an update."""
        return next(iter(self._outlines.values()), None)

    def outline(self, number: int) -> Outline | None:
        """Return the outline of a step, or None if it was not recorded or made no update."""
        if number not in self.true_norms:
            return None
        return self._outlines.get(number) or outline_of(self._judged_step(number))

    @functools.cached_property
    def measured(self) -> Measured | None:
        """What the run from nudged weights shows, if the recording has one that is comparable with it."""
        folder, own = self.recording.folder / folders.NUDGED, self.first_outline
        if own is None or not folders.launches(folder):
            return None
        recording = read_recording(folder)
        if own.number not in recording.steps:
            return None
        step = Step(Model(recording, self.model), own.number)
        pair = None if step.skipping else Pair(outline_of(JudgedStep(step, None, is_first=False)), own)
        if pair is None or comparable.other_model(pair) or comparable.other_inputs(pair):
            return None
        if np.median(pair.weights.error) > 2 * recording.launches[0].settings.nudge + pair.precision.roundoff:
            return None  # the script draws other weights each time
        found, is_telling = pair.before.differences, pair.has_gradient & ~pair.before.is_noise
        columns = []
        for values in (found.error, np.abs(found.factor - 1)):
            column = np.full(len(self.model.params), np.median(values[is_telling]) if is_telling.any() else 0.0)
            np.maximum.at(column, pair.theirs[is_telling], values[is_telling])
            columns.append(column)
        return Measured(*columns)

    @functools.cached_property
    def verdict(self) -> Verdict:
        """The worst result of each check over all the steps."""
        compared = self.comparer.verdicts if self.comparer else {}
        verdicts = [
            dataclasses.replace(own, checks={**own.checks, **compared.get(number, Verdict({})).checks})
            for number, own in self.verdicts.items()
        ]
        merged = merge(verdicts, "step", list(self.verdicts))[0] if verdicts else Verdict({})
        checks = dict(merged.checks)
        if self._with_dropout.grade == OUTSIDE:
            checks[CheckName.REPLICAS_AGREE] = self._with_dropout
        for name in self.probe.verdict.failed() if self.probe else ():
            assert self.probe is not None
            if checks.get(name, Check()).grade != OUTSIDE:
                check = self.probe.verdict.checks[name]
                checks[name] = dataclasses.replace(check, message=f"with a larger loss, {check.message}")
        return dataclasses.replace(merged, checks=checks)

    @functools.cached_property
    def diagnosis(self) -> Diagnosis:
        """Every cause, in the order in which a step works."""
        found = []
        if self._with_dropout.grade == OUTSIDE:
            quoted = Quoted(CheckName.REPLICAS_AGREE, self._with_dropout.message)
            found.append(
                Diagnosis((Cause(CauseKind.DROPOUT_DIFFERS, ranks=self._with_dropout.ranks, evidence=quoted),))
            )
        if self._other_failure is not None:
            found.append(attempt(self._other_failure.causes_outside_the_clip))
        if self.comparer is not None:
            found.append(Diagnosis(tuple(self.comparer.causes), self.comparer.diagnosis_error))
        if self._clip_failures:
            found.append(attempt(lambda: clip_causes(self._clip_failures)))
        elif self.comparer is not None:
            found.append(attempt(self.comparer.clip_causes))
        if self.probe is not None and self.probe.verdict.failed():
            kinds = {cause.kind for each in found for cause in each.causes}
            probed = self.probe.diagnosis
            found.append(probed._replace(causes=tuple(each for each in probed.causes if each.kind not in kinds)))
        causes: list[Cause] = [cause for each in found for cause in each.causes]
        return Diagnosis(tuple(causes), "".join(each.error for each in found))
