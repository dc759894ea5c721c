"""Judges several recordings, each against the run of the reference that was made for it."""

from collections.abc import Sequence

import numpy as np

from clipcheck.core.recordings import Recording
from clipcheck.core.secrets import masked_words
from clipcheck.recording import folders
from clipcheck.recording.coverage import not_judged_reasons
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.reading import read_recording


def judge(recordings: Sequence[Recording]) -> list[JudgedJob]:
    """Judge the first recording by itself, and the others against it too.

    Where the reference followed the first job, and is right, that run is shown in its place.
    """
    with np.errstate(all="ignore"):
        reference = JudgedJob(recordings[0], is_reference=len(recordings) > 1)
        others = [_against(recording, reference) for recording in recordings[1:]]
        if others and others[0].reference is not None and _is_right(reference) and _is_right(others[0].reference):
            reference = others[0].reference
        shown = [job.comparer.shown.job.number for job in others if job.comparer and job.comparer.shown]
        reference.show(min(shown, default=0))
    return [reference, *others]


def _is_right(job: JudgedJob) -> bool:
    return not not_judged_reasons(job) and not job.verdict.failed()


def _against(recording: Recording, reference: JudgedJob) -> JudgedJob:
    alignment = recording.alignment
    if alignment is None or masked_words(alignment.reference) != reference.recording.command:
        return JudgedJob(recording, reference)
    if alignment.is_followed:
        following = read_recording(recording.folder / folders.FOLLOWING, reference.recording.name)
        return JudgedJob(recording, JudgedJob(following, is_reference=True), alignment=alignment, as_typed=reference)
    return JudgedJob(recording, reference, alignment=alignment)
