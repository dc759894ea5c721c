"""Finds what a reader should know of how far a job's verdict reaches."""

import math
import shlex
from collections.abc import Iterable, Iterator

import numpy as np

from clipcheck.core.precision import MEASURED_MULTIPLE
from clipcheck.core.remarks import Note, Noted
from clipcheck.core.text import name_ranks
from clipcheck.judge.layout_checks import steady_total
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.step_checks import CheckedStep
from clipcheck.recording.judged_job import JudgedJob

_SPLIT_THE_GRAPH = frozenset({"tp", "etp", "cp", "ep", "pp"})


def notes_on(job: JudgedJob, is_judged_in_full: bool) -> Iterator[tuple[Note, ...]]:
    """Yield the notes, a paragraph at a time: what was judged, by which bound, and how the job was run."""
    if job.shown is not None:
        yield _what_was_judged(job)
        if not job.verdict.failed():
            yield from _what_was_checked(job)
        notes = [note for note in job.notes if note.kind is not Noted.CHECKED_WEIGHTS]
        notes += [*_about_the_clip(job, job.shown, is_judged_in_full), *_left_unchecked(job)]
        yield from ((note,) for note in notes)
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


def _what_was_checked(job: JudgedJob) -> Iterator[tuple[Note, ...]]:
    """Yield a line for each check that passed in every step."""
    replayed, ranks = job.recording.replayed_steps, len(job.recording.ranks)
    tallies = [tally for tally in job.tallies if tally.number not in replayed]
    if not tallies or job.shown is None:
        return
    if not job.shown.step.before.is_first.all() and not job.shown.step.reduced_inside.any():
        yield (Note(Noted.CHECKED_REPLICAS),)
    yield from ((note,) for note in job.notes if note.kind is Noted.CHECKED_WEIGHTS)
    if all(tally.is_counted for tally in tallies):
        passes = max(tally.passes for tally in tallies)
        yield (Note(Noted.CHECKED_COUNTING, numbers=(passes,), quoted=name_ranks(range(ranks))),)
    are_even = all(tally.tokens for tally in tallies)
    paragraph = [Note(Noted.CHECKED_TOKENS)] if are_even else []
    if (total := steady_total(tallies)) and not job.shown.step.reduced_inside.any():
        kind = Noted.TOTAL_OF_TOKENS if are_even else Noted.TOTAL_OF_LOSSES
        if are_even or (total >= 1 and total.is_integer()):  # a loss that cannot be read may be a sum
            paragraph.append(Note(kind, quoted="" if total == 1 else f"{total:.4g} times "))
    elif are_even and not total:
        totals = [tally.total or 0.0 for tally in tallies]
        paragraph.append(Note(Noted.TOTAL_VARIES, numbers=(min(totals), max(totals))))
    if paragraph:
        yield tuple(paragraph)
    if job.clip.has_acted and None not in job.clip.max_norms:
        limits = " or ".join(f"{limit:.6g}" for limit in sorted(filter(None, job.clip.max_norms)))
        yield (Note(Noted.CHECKED_CLIP, quoted=_norm_of(job.clip.norm_types, limits)),)
    elif job.clip.has_acted and job.clip.clip_value:
        yield (Note(Noted.CHECKED_CLIP_BY_VALUE, numbers=(job.clip.clip_value,)),)
    elif limit := (job.clip.threshold if job.clip.is_read else job.clip.limit):
        yield (Note(Noted.CHECKED_CLIP_BY_HAND, quoted=_norm_of([limit.p], f"{limit.value:.3g}")),)
    if job.comparer and job.reference and any(finding.verdict.checks for finding in job.comparer.of_updates):
        yield (Note(Noted.CHECKED_UPDATE, job=job.reference.recording.name),)


def _norm_of(types: Iterable[float], value: str) -> str:
    names = ["inf" if math.isinf(p) else f"L{p:g}" for p in sorted(types)]
    return f"an {' or '.join(names)} norm of {value}"


def _left_unchecked(job: JudgedJob) -> Iterator[Note]:
    assert job.shown is not None
    if not job.tallies:
        return
    if replayed := job.recording.replayed_steps:
        yield Note(Noted.REPLAYED, steps=replayed)
    elif not job.shown.step.skipping and not job.shown.step.contributions.were_recorded:
        yield Note(Noted.NO_CONTRIBUTIONS)
    if (is_idle := np.all([tally.is_idle for tally in job.tallies], axis=0)).any():
        yield Note(Noted.NEVER_TRAINED, names=job.model.names(is_idle))
    if job.reference is None and (is_fused := np.any([tally.is_fused for tally in job.tallies], axis=0)).any():
        yield Note(Noted.UPDATED_IN_BACKWARD, names=job.model.names(is_fused))
    is_updated = np.any([tally.has_gradient | tally.is_idle for tally in job.tallies], axis=0)
    if job.reference is None and (is_frozen := job.tallies[0].is_frozen & ~is_updated).any():
        yield Note(Noted.FROZEN, names=job.model.names(is_frozen))
    if step := job.recording.unseen_short_window:
        yield Note(Noted.SHORT_WINDOW_AHEAD, steps=(step,))
    first = job.tallies[0]
    if job.reference is not None and job.reference.tallies and not job.verdict.failed():
        theirs = job.reference.tallies[0]
        is_alike = theirs.microbatches * theirs.data_ranks == first.microbatches * first.data_ranks
        if (
            theirs.microbatches > 1
            and first.microbatches > 1
            and (is_alike or theirs.microbatches == first.microbatches)
        ):
            yield Note(Noted.ACCUMULATES_ALIKE, job=job.reference.recording.name)
    is_split = first.is_split or not _SPLIT_THE_GRAPH.isdisjoint(job.model.axes.sizes)
    if is_split and job.reference is None and not job.is_reference and not job.verdict.failed():
        yield Note(Noted.NEEDS_PARITY, quoted=shlex.quote(shlex.join(job.recording.command)))


def _bound(pair: StepPair) -> list[Note]:
    precision, bound = pair.precision, float(np.median(pair.rtol))
    moved = float(np.median(pair.sensitivity.errors)) if pair.sensitivity else math.nan
    if precision.has_float8:
        return [Note(Noted.BOUND_IN_FLOAT8, numbers=(bound,))]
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
        if probe is not None and is_judged_in_full:
            yield Note(Noted.HAS_NO_CLIP, numbers=(job.clip.largest_norm,))
    elif job.clip.clip_value:
        pass
    elif not job.has_judged_a_clip and not shown.verdict.failed():
        yield Note(Noted.NO_NORM_CLIP)
    elif clipping is not None and not clipping.first_call.function:
        yield from [] if job.clip.is_read else [Note(Noted.UNKNOWN_CLIP)]
    elif clipping is not None and not clipping.shows_norm:
        yield Note(Noted.NO_NORM_RETURNED)
    elif clipping is not None and not any(call and call.pieces for call in clipping.calls):
        yield Note(Noted.NO_GRADIENT_GIVEN)
    if probe is not None and job.clip.has_acted:
        yield Note(Noted.PROBED)
    if shown.unclipped.any():
        yield Note(Noted.UNCLIPPED, names=step.model.names(shown.unclipped))
    if (groups := max(len(shown.clippings), len(probe.clippings) if probe else 0)) > 1:
        yield Note(Noted.CLIPPED_APART, numbers=(groups,))
    if clipping is not None and clipping.estimated:
        yield Note(Noted.NORM_ESTIMATED, names=clipping.estimated, numbers=(clipping.expected.bounds.norm,))
    if step.passes[0].early_clips and not job.verdict.failed():
        yield Note(Noted.CLIPS_EARLY_TOO)
    if unplaced := tuple(param.name for param in step.model.params if not param.is_placed and job.reference is None):
        yield Note(Noted.UNPLACED, names=unplaced)
