"""Says why a job was not judged in full. It passes only if nothing is found here."""

import math
from collections.abc import Iterator

from clipcheck.core.remarks import Reason, Why
from clipcheck.core.verdict import CheckName
from clipcheck.judge.coverage import clips, recordings
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob


def not_judged_reasons(job: JudgedJob) -> list[Reason]:
    """Return the reasons, the first obstacle first. Those that an earlier one would explain are left out."""
    reasons = list(recordings.of_files(job.recording))
    if not job.verdicts:
        return reasons
    if job.uninitialised is not None:
        return [*reasons, job.uninitialised]
    reasons += [] if job.verdict.failed() else recordings.of_later_steps(job.recording, job.tallies)
    reasons += recordings.of_training(job.model, job.has_gradients)
    if job.reference is not None:
        reasons += _of_comparison(job, job.reference) or ([] if reasons else _of_steps_left_out(job, job.reference))
    return list(dict.fromkeys(reasons or _never_tried(job)))


def _of_comparison(job: JudgedJob, reference: JudgedJob) -> list[Reason]:
    name = reference.recording.name
    if job.comparer is None:
        return [Reason(Why.REFERENCE_WITHOUT_STEPS, job=name)]
    if job.alignment.obstacle is not None:
        return [job.alignment.obstacle]
    if job.comparer.reasons or not job.alignment.is_followed:
        return job.comparer.reasons
    return [Reason(Why.IN_FOLLOWING_RUN, reason, job=name) for reason in not_judged_reasons(reference)]


def _of_steps_left_out(job: JudgedJob, reference: JudgedJob) -> list[Reason]:
    assert job.comparer is not None
    covered = set(job.comparer.verdicts)
    if covered:  # the graph has been compared, and a later step's own checks cover the rest
        covered.update(tally.number for tally in job.tallies if tally.is_counted and not job.verdict.failed())
    left_out = tuple(number for number in job.steps if number not in covered)
    if not left_out:
        return []
    if job.comparer.parted is None:
        return [Reason(Why.REFERENCE_SKIPPED, job=reference.recording.name, steps=left_out)]
    why = Why.STEPS_AFTER_A_FAULT if job.verdict.failed() else Why.STEPS_NOT_COMPARED
    return [Reason(why, job.comparer.parted, steps=left_out)]


def _never_tried(job: JudgedJob) -> Iterator[Reason]:
    """Yield what the steps were given no chance to show. What a reference's clip has not, is asked of the job's."""
    yield from job.reasons_of_steps
    if (further := job.further_run(folders.WITH_DROPOUT)) is not None:
        for reason in recordings.of_files(further.recording):
            yield Reason(Why.IN_FURTHER_RUN, reason, path=folders.WITH_DROPOUT)
    if job.is_reference:
        yield from filter(None, [clips.without_limit(job.clip)])
        return
    if not job.verdict.failed():
        yield from job.reasons_of_one_run
    unseen = [finding.reason for finding in job.comparer.of_updates if finding.reason] if job.comparer else []
    if job.comparer and unseen and len(unseen) >= len(job.comparer.verdicts):
        yield unseen[0]
    if job.always_zero:
        yield Reason(Why.ALWAYS_ZERO, names=job.always_zero)
    if (idle := idle_clip(job)) is not None:
        yield from _of_idle_clip(job, idle)
    if job.reference is None and not job.verdict.failed():
        yield from filter(None, [clips.unread(job.clip, len(job.recording.ranks))])


def idle_clip(job: JudgedJob) -> Reason | None:
    """Return the reason that only a probe takes away, if no clip has acted."""
    return clips.not_acting(job.clip, job.recording.settings)


def _of_idle_clip(job: JudgedJob, idle: Reason) -> list[Reason]:
    if {CheckName.GRADS, CheckName.PARITY} & set(job.verdict.failed()) and not job.clip.is_seen:
        return []  # that it has no clip is the finding
    if any(late.max_norm != math.inf for rank in job.recording.ranks for late in rank.late_clips.values()):
        return [Reason(Why.CLIP_LATE)]
    if job.probe is None or (job.recording.settings.named_clip and not job.clip.is_seen):
        return [idle]
    has_no_clip = job.clip.threshold is not None and math.isinf(job.clip.threshold.value)
    return [] if has_no_clip or job.verdict.failed() else [Reason(Why.CLIP_IDLE_IN_PROBE, idle)]
