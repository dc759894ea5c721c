"""Makes the reference follow one job: runs it again with that job's weights and global batches, as far as needed."""

import dataclasses
import math
import sys
from pathlib import Path
from typing import Any

from clipcheck.aligning import control, weights
from clipcheck.aligning.control import Loss
from clipcheck.aligning.feeding import Feeder, streams_of
from clipcheck.aligning.records import MODEL, Instructions, LoadedLate, Trouble
from clipcheck.aligning.streams import LOADER, CannotFeed
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.core.recording_format import Alignment
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.diagnosis.recorded_gradients import is_certain, is_common_factor
from clipcheck.judge import comparable
from clipcheck.judge.pairs import StepPair, total_token_weight
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob

_TOLERATED_DRIFT = 0.25
"""Weights agree while their drift adds no more than this share to the bound."""
_SCALE_MARGIN = 4


class Follower:
    """Call `follow` once. The run that it makes is recorded inside the job's folder, where the judge looks for it."""

    def __init__(self, trials: Trials, store: Path, job: TrialRun, reference: TrialRun, doubt: Reason | None) -> None:
        self._trials, self._store, self._job, self._reference = trials, store, job, reference
        self._name = reference.recording.name
        self._as_typed = JudgedJob(reference.recording, is_reference=True)
        self._as_ran = JudgedJob(job.recording, self._as_typed)
        self._alignment = Alignment(reference.recording.command, doubt_of_direction=doubt)
        self.instructions = Instructions(turns_dropout_off=True)
        """Those of the run that the job is compared with."""
        self.run: TrialRun | None = None
        """That run, if one was made, even if it failed."""

    def follow(self) -> Alignment:
        """Make the runs comparable, and return what the judge must know of that."""
        pairs = self._as_ran.pairs()
        if not pairs or comparable.other_model(pairs[0]) or self._as_ran.has_unusable_weights:
            return self._alignment
        if trouble := _trouble(self._job) or _trouble(self._reference):
            return self._give_up(Why.ALIGNING_FAILED, trouble)
        needs_data = any(comparable.other_data(pair) or not comparable.shows_data(pair) for pair in pairs)
        is_apart = [pair.job.number for pair in pairs if not _agree_on_weights(pair)]
        if not needs_data and not is_apart and len(pairs) == len(self._as_ran.steps):
            return self._with(notes=(Note(Noted.COMPARED_AS_RAN, job=self._name),))
        if not needs_data and pairs[0].job.number not in is_apart and pairs[0].job.apart.size:
            return self._alignment  # its copies differ from then on, and one device cannot have both
        self._plan_weights(pairs[0])
        if unseen := [step for step in self._as_ran.steps if step not in self.instructions.weights]:
            return self._give_up(Why.ALIGNING_FAILED, Reason(Why.WEIGHTS_NOT_KEPT, steps=tuple(unseen)))
        feeder = None
        if needs_data:
            feeder = self._run_with_batches()
        elif failure := self._run_following():
            self._give_up(Why.WEIGHTS_NOT_FOLLOWED, failure)
        if self._alignment.obstacle is not None:
            return self._alignment
        self._with(notes=self._notes(is_apart, feeder), is_followed=True)
        assert self.run is not None
        if is_apart[:1] == [pairs[0].job.number] and any(self.run.events(LoadedLate)):
            self._doubt(Reason(Why.LOADED_LATE, job=self._name))
        if feeder is not None:
            self._check_feeding(feeder)
        return self._alignment

    def _with(self, **changes: Any) -> Alignment:
        self._alignment = dataclasses.replace(self._alignment, **changes)
        return self._alignment

    def _give_up(self, why: Why, failure: Reason, numbers: tuple[float, ...] = ()) -> Alignment:
        return self._with(obstacle=Reason(why, failure, job=self._name, numbers=numbers))

    def _doubt(self, doubt: Reason) -> None:
        self._with(doubt_of_direction=self._alignment.doubt_of_direction or doubt)

    def _plan_weights(self, first: StepPair) -> None:
        other_state = weights.other_state(self._job, self._reference)
        if other_state:
            self._doubt(Reason(Why.OTHER_STATE, names=tuple(other_state)))
        if renamed := first.matched_by_place():
            self._doubt(Reason(Why.MATCHED_BY_ORDER, names=renamed, job=self._name))
        self.instructions = dataclasses.replace(
            self.instructions,
            weights=weights.plan_weights(self._job, self._as_ran.model, self._as_typed.model),
            buffers=weights.plan_buffers(self._job, other_state),
            loss_scales=self._loss_scales(),
            has_optimizer=not self._reference.recording.ranks[0].all_updates[0].is_bare,
        )

    def _loss_scales(self) -> dict[int, float]:
        """Return scales a little below the job's, so that the reference skips no step in which the job updates."""
        scales = {}
        for step, updates in self._job.recording.ranks[0].updates.items():
            if (scale := updates[-1].passes.loss_scale) != 1:
                scales[step] = scale / _SCALE_MARGIN
        return scales

    def _run(self, folder: Path, instructions: Instructions, steps: int, how: str) -> TrialRun:
        print(f"recording {self._name} again, {how}", file=sys.stderr, flush=True)
        settings = dataclasses.replace(self._reference.settings, steps=steps, keep_weights=False)
        return self._trials.run(folder, self._name, self._reference.command, settings, instructions)

    def _run_following(self) -> Reason | None:
        """Run the reference by the instructions, and return what went wrong, if anything."""
        recording, is_fed = self._job.recording, self.instructions.feed is not None
        how = f"with the {'weights and batches' if is_fed else 'weights'} of {recording.name}"
        self.run = self._run(recording.folder / folders.FOLLOWING, self.instructions, recording.steps[-1], how)
        if not self.run.launched.ending.is_orderly:
            return Reason(Why.ENDED_WITH_BATCHES if is_fed else Why.ENDED_WITH_WEIGHTS, ending=self.run.launched.ending)
        return _trouble(self.run)

    def _judged(self) -> JudgedJob:
        assert self.run is not None
        following = JudgedJob(self.run.recording, is_reference=True)
        return JudgedJob(self._job.recording, following, alignment=Alignment((), is_followed=True))

    def _run_with_batches(self) -> Feeder | None:
        """Feeding a DataLoader's batches misleads no script, so that is tried first."""
        cp_indices = [rank.axes.get("cp", (0, 1))[0] for rank in self._job.recording.ranks]
        for source in (LOADER, MODEL):
            try:
                feeder = Feeder(streams_of(self._job, source), streams_of(self._reference, source), source, cp_indices)
            except CannotFeed as error:
                if self.run is None:
                    self._give_up(Why.BATCHES_NOT_FOLLOWED, Reason(Why.CANNOT_FEED, quoted=str(error)))
                continue
            self.instructions = dataclasses.replace(self.instructions, feed=feeder.feed(self._store))
            if failure := self._run_following():
                why = Why.LARGER_BATCHES_NOT_FOLLOWED if feeder.is_resized else Why.BATCHES_NOT_FOLLOWED
                self._give_up(why, failure, (max(feeder.growth.values()),))
            elif any(map(comparable.other_data, self._judged().pairs())):
                self._give_up(Why.BATCHES_NOT_FOLLOWED, Reason(Why.OTHER_SAMPLES_REMAIN))
            else:
                self._with(obstacle=None)
                return feeder
        return None

    def _notes(self, is_apart: list[int], feeder: Feeder | None) -> tuple[Note, ...]:
        steps = tuple(self._as_ran.steps)
        if feeder is None:
            later = tuple(step for step in steps if step >= min(is_apart, default=steps[-1]))
            return (Note(Noted.GIVEN_WEIGHTS, job=self._name, steps=later),)
        notes = [
            Note(Noted.FED_BY_LOADER if feeder.source == LOADER else Noted.FED_AT_MODEL, job=self._name, steps=steps)
        ]
        if feeder.is_resized:
            notes.append(Note(Noted.RESIZED, numbers=(max(feeder.growth.values()),)))
        if feeder.has_one_stream and len(self._job.recording.ranks) > 1:
            notes.append(Note(Noted.ONE_STREAM))
        return tuple(notes)

    def _check_feeding(self, feeder: Feeder) -> None:
        """Run the control where the reference's loss may have been misled, or may have grown with its batch."""
        if feeder.has_guessed_order:
            self._doubt(Reason(Why.SEQUENCE_ORDER_GUESSED))
        judged = self._judged()
        causes = judged.comparer.diagnosis.causes if judged.comparer else []
        is_accused = any(is_common_factor(cause) or not is_certain(cause) for cause in causes)
        may_have_grown = feeder.is_resized and not self._keeps_its_token_weight(judged)
        if not (is_accused or may_have_grown):
            return
        loss = self._control(feeder, judged, is_doubled=may_have_grown or feeder.may_mislead)
        if loss is Loss.MISLED or (loss is Loss.SUM and feeder.may_mislead and is_accused):
            doubt = Reason(
                Why.MISLED_BY_SIZE if may_have_grown and feeder.source == LOADER else Why.MISLED, job=self._name
            )
            self._with(doubt_of_direction=doubt, doubt_of_scale=doubt, obstacle=doubt if may_have_grown else None)
        if loss is Loss.SUM and may_have_grown:
            self._scale_the_sum(feeder)

    def _keeps_its_token_weight(self, judged: JudgedJob) -> bool:
        """Return whether the weights of the reference's tokens add up to what they did in its own, other batch."""
        assert judged.reference is not None
        totals = [total_token_weight(job.first_outline) for job in (self._as_typed, judged.reference)]
        return totals[0] is not None and totals[1] is not None and math.isclose(totals[0], totals[1], rel_tol=0.02)

    def _control(self, feeder: Feeder, judged: JudgedJob, is_doubled: bool) -> Loss:
        assert judged.reference is not None and judged.comparer is not None
        repeated = judged.comparer.shown.job.number if judged.comparer.shown else feeder.steps[-1]
        last = control.DOUBLED_STEP if is_doubled else control.PADDED_STEP
        try:
            feed = feeder.repeating_feed(self._store, repeated, last)
        except CannotFeed:
            return Loss.MISLED

        def repeating(by_step: dict[int, Any]) -> dict[int, Any]:
            return dict.fromkeys(range(1, last + 1), by_step[repeated]) if repeated in by_step else {}

        instructions = dataclasses.replace(
            self.instructions,
            weights=repeating(self.instructions.weights),
            buffers=repeating(self.instructions.buffers),
            loss_scales=repeating(self.instructions.loss_scales),
            feed=feed,
            clears_gradients=True,
        )
        run = self._run(self._trials.new_folder(), instructions, last, "to see that nothing else moves its gradients")
        return control.read_control(JudgedJob(run.recording, judged.reference), is_doubled)

    def _scale_the_sum(self, feeder: Feeder) -> None:
        """Data parallelism averages over the ranks, so a sum is compared for each batch of the reference's own size."""
        factors = {step: 1 / growth for step, growth in feeder.growth.items()}
        self.instructions = dataclasses.replace(self.instructions, loss_factors=factors)
        if failure := self._run_following():
            self._give_up(Why.LARGER_BATCHES_NOT_FOLLOWED, failure, (max(feeder.growth.values()),))
        self._with(notes=(*self._alignment.notes, Note(Noted.LOSS_DIVIDED)))
        typed_total = total_token_weight(self._as_typed.first_outline)
        is_a_mean_by_itself = typed_total is not None and math.isclose(typed_total, 1, rel_tol=0.02)
        if not is_a_mean_by_itself and self._alignment.doubt_of_scale is None:
            doubt = Reason(Why.LOSS_IS_A_SUM, job=self._name)
            self._with(doubt_of_scale=doubt, doubted_factor=max(feeder.growth.values()))


def _agree_on_weights(pair: StepPair) -> bool:
    if comparable.other_weights(pair) and not pair.is_later:
        return False
    return not pair.drift_slack or (
        pair.drift_slack <= _TOLERATED_DRIFT * pair.precision.rtol and bool(pair.precision.is_smooth)
    )


def _trouble(run: TrialRun) -> Reason | None:
    """Return why a run did not do as it was told, if it did not."""
    for rank, trouble in run.events(Trouble):
        error = trouble.error.strip().splitlines()[-1]
        return Reason(Why.RANK_RAISED, ranks=(rank,), job=run.recording.name, quoted=error)
    return None
