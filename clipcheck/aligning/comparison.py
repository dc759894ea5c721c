"""Everything that aligning does for one job, once that job and the reference have run."""

import dataclasses
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from clipcheck.aligning import shards, unsummed, weights
from clipcheck.aligning.feeding import batch_keys
from clipcheck.aligning.following import Follower
from clipcheck.aligning.records import DROPOUT_NOTE, Instructions
from clipcheck.aligning.trials import Run, Trials
from clipcheck.core.errors import cannot_write
from clipcheck.core.verdict import CheckName
from clipcheck.recording import folders
from clipcheck.recording.judging.gaps import repeats_one_device
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.together import judge
from clipcheck.recording.reading import read_recording
from clipcheck.recording.records import ALIGNMENT_FILE, Alignment, Gap, Settings, to_json
from clipcheck.reports.cause_text.phrases import some


class Aligned(NamedTuple):
    """The last run of a job, the run of the reference that it is compared with, and how that was made."""

    job: Run
    reference: Run
    instructions: Instructions
    failed: Run | None = None
    """A run of the reference that failed as it followed the job."""


def align(trials: Trials, store: Path, job: Run, reference: Run, record_again: Callable[[Settings], Run]) -> Aligned:
    """Make the runs that the comparison needs, and leave in the job's folder what the judge must know of them."""
    gap = doubt = None
    inferred = _infer_shards(job, reference)
    if inferred is not None and inferred.unknown:
        gap = _ask_for_positions(job, inferred, f"Where the shards of {some(inferred.unknown)} lie cannot be told.")
    elif inferred is not None:
        print(f"{job.recording.name} holds plain shards, whose positions were inferred.", file=sys.stderr)
        declared = dataclasses.replace(inferred.declarations, rename=job.settings.declared.rename)
        job = record_again(dataclasses.replace(job.settings, declared=declared))
        if inferred.guessed:
            why = f"The shards of {some(inferred.guessed)} were taken to lie in the order of the ranks, and none fused."
            doubt = _ask_for_positions(job, inferred, why)

    has_no_group = job.recording.stray_processes > 0 and job.recording.world_size == 1
    if inferred is None and (has_no_group or repeats_one_device(job.recording)):
        why = "Its processes each train as one device would, so nothing shows whether gradients are summed over them."
        gap = Gap(why, "Check that it joins them in a process group, wraps the model, and gives each its own data.")

    follower = Follower(trials, store, job, reference, doubt)
    can_follow = gap is None and job.launched.ending.is_orderly
    alignment = follower.follow() if can_follow else Alignment(reference.recording.command, gap=gap)
    if inferred is not None and gap is None:
        axes = some(list(dict.fromkeys(shard.axis for shard in inferred.declarations.shard)))
        note = f"{alignment.note} Its plain shards were found to lie along {axes}."
        alignment = dataclasses.replace(alignment, note=note.strip())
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


def _infer_shards(job: Run, reference: Run) -> shards.Inferred | None:
    """What the user has declared of the shards or of the mesh stands."""
    if job.settings.declared.shard or job.settings.declared.mesh:
        return None
    theirs = Model(reference.recording)
    initial = [next(iter(weights.kept_by_step(run).values()), {}) for run in (job, reference)]
    return shards.infer(Model(job.recording, theirs), theirs, initial[0], initial[1], batch_keys(job))


def _ask_for_positions(job: Run, inferred: shards.Inferred, why: str) -> Gap:
    path = job.recording.folder / folders.SUGGESTED_DECLARATIONS
    _write(path, shards.as_toml(inferred))
    return Gap(why, f"Check the marked entries of {path}, and add --declare {job.recording.name}=THAT_FILE.")


def _run_with_dropout(trials: Trials, job: Run, reference: JudgedJob | None) -> None:
    """Ranks that share a batch must draw the same masks for what they both compute. That shows only with dropout on."""
    keys = batch_keys(job)
    if DROPOUT_NOTE not in job.recording.notes or len(set(keys)) == len(keys):
        return
    if CheckName.REPLICAS_AGREE not in JudgedJob(job.recording, reference).verdict.failed():
        name = job.recording.name
        print(f"recording {name} again, for one step with its dropout on", file=sys.stderr, flush=True)
        settings = dataclasses.replace(job.settings, steps=1)
        trials.run(job.recording.folder / folders.WITH_DROPOUT, name, job.command, settings, Instructions())
