"""Finds what a reader should know of how far a job's verdict reaches."""

import math
from collections.abc import Iterator

import numpy as np

from clipcheck.core.precision import MEASURED_MULTIPLE
from clipcheck.core.remarks import Note, Noted
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.recording.judged_job import JudgedJob


def notes_on(job: JudgedJob, is_judged_in_full: bool) -> Iterator[tuple[Note, ...]]:
    """Yield the notes, a paragraph at a time: what was judged, by which bound, and how the job was run."""
    if job.shown is not None:
        yield _what_was_judged(job)
        yield from ((note,) for note in _about_the_clip(job, job.shown, is_judged_in_full))
    if job.alignment.notes:
        yield job.alignment.notes
    if job.recording.is_simulated:
        yield (Note(Noted.SIMULATED),)
    if is_judged_in_full and not job.recording.is_orderly:
        yield (Note(Noted.ENDED_LATER, ending=job.recording.disorderly_ending),)


def _what_was_judged(job: JudgedJob) -> tuple[Note, ...]:
    if job.comparer is None or (pair := job.comparer.shown) is None:
        return (Note(Noted.JUDGED_ALONE, steps=tuple(job.verdicts)),)
    compared = Note(
        Noted.COMPARED, steps=tuple(job.verdicts), job=pair.reference.name, other_steps=tuple(job.comparer.verdicts)
    )
    return compared, *_bound(pair)


def _bound(pair: StepPair) -> list[Note]:
    precision, bound = pair.precision, float(np.median(pair.rtol))
    moved = float(np.median(pair.sensitivity.errors)) if pair.sensitivity else math.nan
    if bound > precision.rtol:
        kind = Noted.BOUND_BY_NUDGE if math.isclose(bound, MEASURED_MULTIPLE * moved) else Noted.BOUND_BY_ANGLE
        return [Note(kind, numbers=(bound, moved), quoted=precision.dtype)]
    kind = Noted.BOUND_DERIVED if precision.is_smooth else Noted.BOUND_WITH_KINKS
    derived = Note(kind, numbers=(bound,), quoted=precision.dtype)
    return [derived, Note(Noted.NUDGE_MEASURED, numbers=(moved,))] if pair.sensitivity else [derived]


def _about_the_clip(job: JudgedJob, shown: CheckedStep, is_judged_in_full: bool) -> Iterator[Note]:
    step, clipping, probe = shown.step, shown.shown_clipping, job.probe
    if any(rank.late_clips for rank in job.recording.ranks):
        yield Note(Noted.CLIPS_LATE)
    elif not job.clip.has_acted and not job.clip.has_limit:
        if probe is not None and not probe.clip.has_acted and is_judged_in_full:
            yield Note(Noted.HAS_NO_CLIP, numbers=(probe.clip.largest_norm,))
    elif not job.has_judged_a_clip and not shown.verdict.failed():
        yield Note(Noted.NO_NORM_CLIP)
    elif clipping is not None and not clipping.first_call.function:
        yield Note(Noted.UNKNOWN_CLIP)
    elif clipping is not None and not clipping.shows_norm:
        yield Note(Noted.NO_NORM_RETURNED)
    elif clipping is not None and not any(call and call.pieces for call in clipping.calls):
        yield Note(Noted.NO_GRADIENT_GIVEN)
    if probe is not None and probe.clip.has_acted:
        yield Note(Noted.PROBED)
    if shown.unclipped.any():
        yield Note(Noted.UNCLIPPED, names=step.model.names(shown.unclipped))
    if clipping is not None and clipping.estimated:
        yield Note(Noted.NORM_ESTIMATED, names=clipping.estimated, numbers=(clipping.expected.bounds.norm,))
    if step.passes[0].early_clips:
        yield Note(Noted.CLIPS_EARLY_TOO)
    if unplaced := tuple(param.name for param in step.model.params if not param.is_placed and job.reference is None):
        yield Note(Noted.UNPLACED, names=unplaced)
