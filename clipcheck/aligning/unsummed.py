"""Finds shards whose gradients hold only their own rank's samples. Unlike copies, those show nothing by themselves.

The job runs once more, with no loss on rank 0 and on the ranks that share its batch. A shard of rank 0's that is summed
over the ranks still gets the others' gradients, and one that is not gets zeros.
"""

import dataclasses
import sys

from clipcheck.aligning.feeding import batch_keys
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.core.causes import CauseKind
from clipcheck.core.recordings import RankLog
from clipcheck.recording.judged_job import JudgedJob


def find(trials: Trials, job: TrialRun, judged: JudgedJob) -> tuple[str, ...]:
    """Return those of the parameters that differ for no known cause whose shards are never summed."""
    keys, comparer = batch_keys(job), judged.comparer
    if comparer is None or comparer.shown is None or len(set(keys)) == 1:
        return ()
    unexplained = {
        name for cause in comparer.diagnosis.causes if cause.kind is CauseKind.UNEXPLAINED for name in cause.parameters
    }
    suspects = [param for param in judged.model.params if param.name in unexplained]
    if not any(param.piece.size < param.size for param in suspects):
        return ()

    name, step = job.recording.name, comparer.shown.job.number
    print(f"recording {name} again, to see whether other ranks' samples reach its shards", file=sys.stderr, flush=True)
    sharing = tuple(rank for rank, key in enumerate(keys) if key == keys[0])
    instructions = Instructions(turns_dropout_off=True, loss_factors={step: 0.0}, factor_ranks=sharing)
    settings = dataclasses.replace(job.settings, steps=step)
    again = trials.run(trials.new_folder(), name, job.command, settings, instructions).recording
    if step not in again.steps:
        return ()

    vanished = _with_gradients(job.recording.ranks[0], step) - _with_gradients(again.ranks[0], step)
    elsewhere = set().union(*(_with_gradients(rank, step) for rank in again.ranks[1:]))
    unsummed = [param.name for param in suspects if (vanished & elsewhere).intersection(param.parts[0].names)]
    # Other ranks' samples may well miss a few shards, such as rows of an embedding.
    return tuple(unsummed) if 2 * len(unsummed) > len(suspects) else ()


def _with_gradients(rank: RankLog, step: int) -> set[str]:
    """Return the names of the gradients that are not all zeros on a rank."""
    names = set()
    for update in rank.updates[step]:
        if (block := update.before or update.consumed) is not None:
            names |= {rank.pieces[row["piece"]].name for row in rank.rows(block) if row["powers"].any()}
    return names
