"""Finds shards whose gradients hold only their own rank's samples. Unlike copies, those show nothing by themselves.

The job runs once more, with half the loss on every rank that has other samples than rank 0. A shard of rank 0's that is
summed over the ranks then changes, and one that is not stays as it was.
"""

import dataclasses
import sys

import numpy as np

from clipcheck.aligning.feeding import batch_keys
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import Run, Trials
from clipcheck.core.causes import CauseKind
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.reading import Rank

_FACTOR = 0.5
_TOLERANCE = 0.02
"""A gradient has stayed the same, or been halved, to within this share of its norm."""


def find(trials: Trials, job: Run, judged: JudgedJob) -> tuple[str, ...]:
    """Return those of the parameters that differ for no known cause whose shards are never summed."""
    keys, comparer = batch_keys(job), judged.comparer
    if comparer is None or comparer.shown is None or len(set(keys)) == 1:
        return ()
    unexplained = {
        name for cause in comparer.causes if cause.kind is CauseKind.UNEXPLAINED for name in cause.parameters
    }
    suspects = [param for param in judged.model.params if param.name in unexplained]
    if not any(param.piece.size < param.size for param in suspects):
        return ()

    name, step = job.recording.name, comparer.shown.job.number
    print(f"recording {name} again, to see whether other ranks' samples reach its shards", file=sys.stderr, flush=True)
    others = [rank for rank, key in enumerate(keys) if key != keys[0]]
    instructions = Instructions(turns_dropout_off=True, loss_factors={step: _FACTOR}, factor_ranks=tuple(others))
    settings = dataclasses.replace(job.settings, steps=step)
    again = trials.run(trials.new_folder(), name, job.command, settings, instructions).recording
    if step not in again.steps:
        return ()

    def multiples(rank: int, factor: float) -> set[str]:
        return _multiples(_sketches(again.ranks[rank], step), _sketches(job.recording.ranks[rank], step), factor)

    if not any(multiples(rank, _FACTOR) for rank in others):  # the factor reached no loss, or the job is not seeded
        return ()
    unchanged = multiples(0, 1)
    return tuple(param.name for param in suspects if unchanged.intersection(param.parts[0].names))


def _sketches(rank: Rank, step: int) -> dict[str, np.ndarray]:
    """Return the sketch of each gradient before the clip, by its name."""
    sketches = {}
    for update in rank.updates[step]:
        if (block := update.before or update.consumed) is not None:
            for row in rank.rows(block):
                sketches[rank.pieces[row["piece"]].name] = row["sketch"]
    return sketches


def _multiples(later: dict[str, np.ndarray], earlier: dict[str, np.ndarray], factor: float) -> set[str]:
    names = set()
    for name in later.keys() & earlier.keys():
        if np.linalg.norm(later[name] - factor * earlier[name]) < _TOLERANCE * np.linalg.norm(later[name]):
            names.add(name)
    return names
