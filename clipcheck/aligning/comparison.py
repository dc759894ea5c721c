"""Everything that aligning does for one job, once that job and the reference have run."""

import dataclasses
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from clipcheck.aligning import shards, unsummed, weights
from clipcheck.aligning.feeding import batch_keys
from clipcheck.aligning.following import Follower
from clipcheck.aligning.records import DROPOUT_NOTE, Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.core.errors import cannot_write
from clipcheck.core.recording_format import ALIGNMENT_FILE, Alignment, Settings, to_json
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.verdict import CheckName
from clipcheck.judge.coverage.recordings import repeats_one_device
from clipcheck.judge.joining.model import JobModel
from clipcheck.recording import folders
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.reading import read_recording
from clipcheck.recording.together import judge


class Aligned(NamedTuple):
    """The last run of a job, the run of the reference that it is compared with, and how that was made."""

    job: TrialRun
    reference: TrialRun
    instructions: Instructions
    failed: TrialRun | None = None
    """A run of the reference that failed as it followed the job."""


def align(
    trials: Trials, store: Path, job: TrialRun, reference: TrialRun, record_again: Callable[[Settings], TrialRun]
) -> Aligned:
    """Make the runs that the comparison needs, and leave in the job's folder what the judge must know of them."""
    obstacle = doubt = None
    inferred = _infer_shards(job, reference)
    if inferred is not None and inferred.unknown:
        obstacle = _ask_for_positions(job, inferred, Why.SHARDS_UNKNOWN, inferred.unknown)
    elif inferred is not None:
        print(f"{job.recording.name} holds plain shards, whose positions were inferred.", file=sys.stderr)
        declared = dataclasses.replace(inferred.declarations, rename=job.settings.declared.rename)
        job = record_again(dataclasses.replace(job.settings, declared=declared))
        if inferred.guessed:
            doubt = _ask_for_positions(job, inferred, Why.SHARDS_GUESSED, inferred.guessed)

    has_no_group = job.recording.stray_processes > 0 and job.recording.world_size == 1
    if inferred is None and (has_no_group or repeats_one_device(job.recording)):
        obstacle = Reason(Why.EACH_TRAINS_ALONE)

    follower = Follower(trials, store, job, reference, doubt)
    can_follow = obstacle is None and job.launched.ending.is_orderly
    alignment = follower.follow() if can_follow else Alignment(reference.recording.command, obstacle=obstacle)
    if inferred is not None and obstacle is None:
        axes = tuple(dict.fromkeys(shard.axis for shard in inferred.declarations.shard))
        alignment = dataclasses.replace(alignment, notes=(*alignment.notes, Note(Noted.SHARDS_FOUND, names=axes)))
    _write(job.recording.folder / ALIGNMENT_FILE, to_json(alignment))
    if names := unsummed.find(trials, job, judge([reference.recording, read_recording(job.recording.folder)])[1]):
        _write(job.recording.folder / ALIGNMENT_FILE, to_json(dataclasses.replace(alignment, unsummed=names)))
    _run_with_dropout(trials, job, JudgedJob(reference.recording, is_reference=True))
    if not folders.launches(reference.recording.folder / folders.WITH_DROPOUT):
        _run_with_dropout(trials, reference, None)

    if alignment.is_followed and follower.run is not None:
        return Aligned(job, follower.run, follower.instructions)
    has_failed = follower.run is not None and not follower.run.launched.ending.is_orderly
    return Aligned(job, reference, Instructions(turns_dropout_off=True), follower.run if has_failed else None)


def _write(path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise cannot_write(path, error) from error


def _infer_shards(job: TrialRun, reference: TrialRun) -> shards.Inferred | None:
    """What the user has declared of the shards or of the mesh stands."""
    if job.settings.declared.shard or job.settings.declared.mesh:
        return None
    theirs = JobModel(reference.recording)
    initial = [next(iter(weights.kept_by_step(run).values()), {}) for run in (job, reference)]
    return shards.infer(JobModel(job.recording, theirs), theirs, initial[0], initial[1], batch_keys(job))


def _ask_for_positions(job: TrialRun, inferred: shards.Inferred, why: Why, names: Sequence[str]) -> Reason:
    path = job.recording.folder / folders.SUGGESTED_DECLARATIONS
    _write(path, shards.as_toml(inferred))
    return Reason(why, names=tuple(names), path=str(path), job=job.recording.name)


def _run_with_dropout(trials: Trials, job: TrialRun, reference: JudgedJob | None) -> None:
    """Ranks that share a batch must draw the same masks for what they both compute. That shows only with dropout on."""
    keys = batch_keys(job)
    if DROPOUT_NOTE not in job.recording.notes or len(set(keys)) == len(keys):
        return
    if CheckName.REPLICAS_AGREE not in JudgedJob(job.recording, reference).verdict.failed():
        name = job.recording.name
        print(f"recording {name} again, for one step with its dropout on", file=sys.stderr, flush=True)
        settings = dataclasses.replace(job.settings, steps=1)
        trials.run(job.recording.folder / folders.WITH_DROPOUT, name, job.command, settings, Instructions())
