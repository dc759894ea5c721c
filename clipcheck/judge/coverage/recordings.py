"""Finds what is missing from a recording's files, or from the training that they hold."""

from collections.abc import Iterator, Sequence

import numpy as np

from clipcheck.core.recording_format import FIRST_STEPS
from clipcheck.core.recordings import Recording
from clipcheck.core.remarks import Reason, Why
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.snapshots import Wholes
from clipcheck.judge.tallies import StepTally

_LARGEST_WEIGHT = 1e6


def of_files(recording: Recording) -> Iterator[Reason]:
    """Yield what is missing from the files, or is in them and was not judged."""
    if missing := _missing_steps(recording):
        yield missing
    elif lost := recording.lost or _lost_steps(recording):
        yield Reason(Why.LOST_PARTS, names=tuple(lost))
    if recording.stray_processes:
        trained = len(recording.ranks) + recording.stray_processes
        yield Reason(Why.STRAY_PROCESSES, numbers=(trained, recording.world_size))


def _missing_steps(recording: Recording) -> Reason | None:
    steps, wanted = recording.steps, recording.settings.steps or FIRST_STEPS
    for rank in recording.ranks:
        if rank.error:
            error = rank.error.strip().rpartition("\n")[2]
            return Reason(Why.RECORDER_FAILED, ranks=(rank.process.rank,), quoted=error, path=str(rank.path))
    if recording.unrecorded and not recording.not_loaded:
        return Reason(Why.STEPS_UNSEEN, quoted=recording.unrecorded)
    if not recording.is_orderly and (not steps or steps[-1] < wanted or None in recording.endings):
        ending = recording.disorderly_ending
        why = Why.NO_ENDING if ending is None else Why.NOT_SIMULATED if ending.not_simulated else Why.ENDED_EARLY
        return Reason(why, ending=ending, steps=tuple(steps))
    if steps:
        return None
    if recording.not_loaded:
        return Reason(Why.RECORDER_NOT_LOADED, quoted=recording.not_loaded)
    if recording.replayed_steps:
        return Reason(Why.ONLY_REPLAYS)
    if not any(rank.updates for rank in recording.ranks):
        return Reason(Why.NO_OPTIMIZER_STEP)
    return Reason(Why.MISSING_RANKS, ranks=tuple(recording.missing_ranks or [0]), numbers=(recording.world_size,))


def _lost_steps(recording: Recording) -> list[str]:
    """Return the steps that the recorder must have written on every rank. An ending need not list the contents."""
    settings, steps = recording.settings, recording.steps
    last = steps[-1]
    if recording.is_orderly:
        last = max(
            number for rank in recording.ranks for number, (first, *_) in rank.updates.items() if not first.is_probe
        )
    if any(ending and ending.how == "stopped" for ending in recording.endings):
        last = max(last, settings.steps or 0)
    last = min(last, FIRST_STEPS if settings.every or not settings.steps else len(steps) + 1)
    return [f"step {number}" for number in range(1, last + 1) if number not in (*steps, *recording.replayed_steps)]


def repeats_one_device(recording: Recording) -> bool:
    """Return whether several ranks, on no mesh and under no wrapper, have the same weights and the same data."""
    if recording.world_size < 2 or not recording.steps:
        return False
    firsts = [(rank, rank.updates[recording.steps[0]][0]) for rank in recording.ranks]
    if any(update.weights is None or not update.passes.rows or rank.axes for rank, update in firsts):
        return False
    contents = set()
    for rank, update in firsts:
        assert update.weights is not None
        contents.add((tuple(update.passes.rows), rank.rows(update.weights)["checksum"].tobytes()))
    return len(contents) == 1


def uninitialised(weights: Wholes, model: JobModel) -> Reason | None:
    """Return a reason if the first step's weights hold what no initialisation gives."""
    is_garbage = weights.exists & ~(weights.norm <= _LARGEST_WEIGHT * np.sqrt(model.sizes))
    return Reason(Why.UNINITIALISED, names=model.names(is_garbage)) if is_garbage.any() else None


def of_later_steps(recording: Recording, steps: Sequence[StepTally]) -> Iterator[Reason]:
    """Yield a reason if the job went on without training: on NaN weights, or with no further update."""
    if ruined := next((step.number for step in steps if step.ruins_weights), None):
        yield Reason(Why.WEIGHTS_NOT_FINITE, steps=(ruined,))
    if steps and {step.number for step in steps} <= set(recording.replayed_steps):
        yield Reason(Why.ONLY_REPLAYS)
    rank = recording.ranks[0]
    last = max(rank.updates, default=0)
    is_probe = recording.settings.probes and len(steps) >= (recording.settings.steps or 0)
    if last and not is_probe and recording.is_orderly:
        passes = len({line.index for line in rank.backward_passes.get(last + 1, ()) if not line.is_asked})
        if passes > 2 * max(update.passes.backwards for update in rank.all_updates):
            yield Reason(Why.NO_MORE_UPDATES, steps=(last,), numbers=(passes,))


def of_training(model: JobModel, has_gradients: bool) -> Iterator[Reason]:
    """Yield what shows that the recorded steps say nothing of training, or that their model is not understood."""
    if not has_gradients:
        yield Reason(Why.NO_GRADIENTS)
    elif not any(update.has_trained for rank in model.ranks for update in rank.all_updates):
        yield Reason(Why.NO_UPDATE)
    if doubtful := tuple(param.name for param in model.params if param.is_doubtful):
        yield Reason(Why.MAYBE_REPLICAS, names=doubtful)
