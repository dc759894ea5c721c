"""Says why a job was not judged in full. It passes only if nothing is found here."""

import math
from collections.abc import Iterator

from clipcheck.core.verdict import CheckName
from clipcheck.recording import folders
from clipcheck.recording.judging import clip_gaps, gaps
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.records import Gap
from clipcheck.reports.cause_text.phrases import steps_in_words


def gaps_of(job: JudgedJob) -> list[Gap]:
    """Return the gaps, the first obstacle first. Those that an earlier one would explain are left out."""
    found = list(gaps.recording_gaps(job.recording))
    if not job.verdicts:
        return found
    if job.uninitialised is not None:
        return [*found, job.uninitialised]
    found += gaps.training_gaps(job.model, any(0 < norm < math.inf for norm in job.true_norms.values()))
    if job.reference is not None:
        found += _of_comparison(job, job.reference) or ([] if found else _of_steps_left_out(job, job.reference))
    if not found:
        found += _never_tried(job)
    return list(dict.fromkeys(found))


def _of_comparison(job: JudgedJob, reference: JudgedJob) -> list[Gap]:
    name = reference.recording.name
    if job.comparer is None:
        return [Gap(f"Its reference, {name}, has no step to compare it with.", "Mend the reference.")]
    if job.alignment.gap is not None:
        return [job.alignment.gap]
    if job.comparer.gaps or not job.alignment.is_followed:
        return job.comparer.gaps
    return [Gap(f"As {name} followed it: {gap.reason}", gap.unlock) for gap in gaps_of(reference)]


def _of_steps_left_out(job: JudgedJob, reference: JudgedJob) -> list[Gap]:
    assert job.comparer is not None
    left_out = [number for number in job.steps if number not in job.comparer.verdicts]
    if not left_out:
        return []
    if not job.comparer.parted:
        reason = f"{reference.recording.name} made no update in {steps_in_words(left_out)}, or one that is not finite."
        return [Gap(reason, "Record it for as many steps, from a loss scale that does not overflow.")]
    reason = f"It was not compared in {steps_in_words(left_out)}: {job.comparer.parted}."
    if job.verdict.failed():
        return [Gap(reason, "Mend the fault, or give --steps 1 to judge the first step alone.")]
    return [Gap(reason, "`clipcheck parity` compares every step, unless given --no-align. Or take fewer --steps.")]


def _never_tried(job: JudgedJob) -> Iterator[Gap]:
    """Yield what the steps were given no chance to show. What a reference's clip has not, is asked of the job's."""
    yield from job.gaps_of_steps
    for name in (folders.WITH_DROPOUT, folders.PROBED):
        if (further := job.further_run(name)) is not None:
            for gap in gaps.recording_gaps(further.recording):
                yield Gap(f"In its {name}: {gap.reason}", gap.unlock)
    if job.is_reference:
        yield from filter(None, [clip_gaps.without_limit(job.clip)])
        return
    if job.always_zero:
        yield gaps.without_gradients(job.always_zero)
    if (idle := idle_clip(job)) is not None:
        yield from _of_idle_clip(job, idle)
    if job.reference is None:
        yield from filter(None, [clip_gaps.unread(job.clip, len(job.recording.ranks))])


def idle_clip(job: JudgedJob) -> Gap | None:
    """Return the gap that only a probe closes, if no clip has acted."""
    return clip_gaps.not_acting(job.clip, job.recording.launches[0].settings)


def _of_idle_clip(job: JudgedJob, idle: Gap) -> list[Gap]:
    if {CheckName.GRADS, CheckName.PARITY} & set(job.verdict.failed()) and not job.clip.is_seen:
        return []  # that it has no clip is the finding
    if any(limit < math.inf for rank in job.recording.ranks for limit in rank.late_clips.values()):
        reason = "It calls its clip only after the optimizer's step, where it can change nothing."
        return [Gap(reason, "Clip before the step. To only measure the norm, use a max_norm of inf.")]
    probe, first = job.probe, job.first_outline
    if probe is None or first is None or (job.recording.launches[0].settings.named_clip and not probe.clip.is_seen):
        return [idle]
    has_no_clip = not probe.clip.has_limit and probe.clip.largest_norm > 2 * first.true_norm
    if not (probe.clip.has_acted or has_no_clip or probe.verdict.failed()):
        return [Gap(f"{idle.reason} A larger loss did not show more.", "Lower max_norm, or give --clip none.")]
    found = list(probe.gaps_of_steps)
    if probe.reference is not None and probe.comparer is not None:
        found += probe.comparer.gaps or _of_steps_left_out(probe, probe.reference)
        found += gaps.recording_gaps(probe.reference.recording)
    elif probe.reference is not None and not probe.is_probe:
        found += _of_comparison(probe, probe.reference)
    return [Gap(f"With a larger loss: {gap.reason}", gap.unlock) for gap in found]
