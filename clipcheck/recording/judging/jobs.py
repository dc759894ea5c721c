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
from clipcheck.recording.judging import comparable, gaps
from clipcheck.recording.judging.alone import JudgedStep
from clipcheck.recording.judging.clip_causes import clip_causes
from clipcheck.recording.judging.clippings import Clipping
from clipcheck.recording.judging.comparing import Comparer
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.outlines import Outline, outline_of
from clipcheck.recording.judging.pairs import Measured, Pair
from clipcheck.recording.judging.steps import Step
from clipcheck.recording.reading import Recording, read_recording
from clipcheck.recording.records import FIRST_STEPS, Alignment, Gap
from clipcheck.reports.cause_text.phrases import steps_in_words


class JudgedJob:
    """Making one judges the recording. Steps are read one at a time, and only what is shown is kept.

    A reference says which parameters are meant to be clipped, so it is free to leave some out.
    """

    def __init__(
        self,
        recording: Recording,
        reference: "JudgedJob | None" = None,
        is_reference: bool = False,
        alignment: Alignment | None = None,
    ) -> None:
        self.recording, self.reference, self._is_reference = recording, reference, is_reference
        self.alignment = alignment or Alignment(())
        self.gaps: list[Gap] = list(gaps.recording_gaps(recording))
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
        self._steps = recording.steps
        if self._steps:
            self._judge()

    @functools.cached_property
    def model(self) -> Model:
        """The job's model, under the reference's names."""
        return Model(self.recording, self.reference.model if self.reference and self.reference.verdicts else None)

    def _judge(self) -> None:
        reference = self.reference
        if reference is not None and reference.verdicts:
            self.comparer = Comparer(reference.outline, reference.measured, self.alignment)
        for number in self._steps:
            judged = self._judged_step(number)
            self._keep(judged)
            if self.comparer is not None:
                self.comparer.add(judged)
        has_gradients = any(0 < norm < math.inf for norm in self.true_norms.values())
        if self._uninitialised is not None:
            self.gaps.append(self._uninitialised)
            return
        self.gaps += gaps.training_gaps(self.model, has_gradients)
        if reference is not None:
            self.gaps += self._comparison_gaps(reference.recording.name)

    def _comparison_gaps(self, name: str) -> list[Gap]:
        if self.comparer is None:
            return [Gap(f"Its reference, {name}, has no step to compare it with.", "Mend the reference.")]
        if self.alignment.gap is not None:
            return [self.alignment.gap]
        if self.gaps or self.comparer.gaps or self.verdict.failed():
            return self.comparer.gaps
        if not self.comparer.verdicts:
            reason = f"It has no step in common with {name} in which both made an update."
            return [Gap(reason, "Record both again, for more steps.")]
        left_out = [number for number in self.steps if number not in self.comparer.verdicts]
        if left_out and self.alignment.is_followed:
            reason = f"{name} made no update in {steps_in_words(left_out)}, or one that is not finite."
            return [Gap(reason, "Let it train for as many steps, from a loss scale that does not overflow.")]
        return []

    @functools.cached_property
    def _uninitialised(self) -> Gap | None:
        first = self.first_outline
        if first is None or math.isfinite(first.true_norm):
            return None
        return gaps.uninitialised(first.weights, self.model)

    @property
    def has_unusable_weights(self) -> bool:
        """Whether it starts from weights that no reference could follow: NaN, or copies that differ."""
        return self._uninitialised is not None or (self.shown is not None and self.shown.starts_apart)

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
        folder = self.recording.folder / folders.WITH_DROPOUT
        if not folders.launches(folder):
            return Check()
        check = JudgedJob(read_recording(folder), self.reference).verdict.checks.get(CheckName.REPLICAS_AGREE, Check())
        return dataclasses.replace(check, message=f"with dropout on, {check.message}")

    def _judged_step(self, number: int) -> JudgedStep:
        unclipped: frozenset[int] | None = None if self._is_reference else frozenset()
        if self.reference is not None and (theirs := self.reference.first_outline) is not None:
            params = enumerate(self.model.params)
            unclipped = frozenset(own for own, param in params if param.counterpart in theirs.unclipped)
        return JudgedStep(Step(self.model, number), unclipped, is_first=self.shown is None)

    def _keep(self, judged: JudgedStep) -> None:
        number, failed = judged.step.number, judged.verdict.failed()
        self.verdicts[number] = judged.verdict
        if not judged.step.skipping:
            self.true_norms[number] = math.hypot(*judged.step.consumed.wholes.norm)
            outline = outline_of(judged)
            self.steps[number] = self._step_record(outline)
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
        if self._with_dropout.grade == OUTSIDE:
            return dataclasses.replace(merged, checks={**merged.checks, CheckName.REPLICAS_AGREE: self._with_dropout})
        return merged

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
        causes: list[Cause] = [cause for each in found for cause in each.causes]
        return Diagnosis(tuple(causes), "".join(each.error for each in found))
