"""Finds what keeps one recording from being judged in full. None of it may pass for a green result."""

from collections.abc import Iterator, Sequence

import numpy as np

from clipcheck.core.text import name_ranks
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.snapshots import Wholes
from clipcheck.recording.reading import Recording
from clipcheck.recording.records import ENDING_FILE, FIRST_STEPS, Ending, Gap
from clipcheck.reports.cause_text.phrases import some

_LARGEST_WEIGHT = 1e6
_COPY_AGAIN = "Copy the recording again, whole, or record the job again."
_HOW_TO_BE_SEEN = (
    "The job must call `step` on a torch.optim.Optimizer, in a Python process that inherits PYTHONPATH and "
    "CLIPCHECK_RECORDING, and has no -I, -E or -S. With ssh, a container or a cluster's queue, run `clipcheck record` "
    "on the far side."
)


def how_it_ended(ending: Ending | None) -> str:
    """Return words such as 'failed with exit code 1'."""
    if ending is None:
        return f"has no {ENDING_FILE} that can be read, so it is still running or its `record` was killed"
    if ending.not_simulated:
        return f"cannot run on simulated GPUs: {ending.not_simulated}"
    if ending.how == "failed":
        return f"failed with exit code {ending.code}"
    words = {"timed out": "ran past --timeout", "interrupted": "was interrupted", "stopped": "was stopped"}
    return words.get(ending.how, "ended")


def recording_gaps(recording: Recording) -> Iterator[Gap]:
    """Yield what is missing from the files, or is in them and was not judged."""
    missing = list(_missing_steps(recording))
    yield from missing
    if not missing and (lost := recording.lost or _lost_steps(recording)):
        yield Gap(f"Its recording has lost all or part of {some(lost)}.", _COPY_AGAIN)
    if recording.stray_processes:
        reason = (
            f"{len(recording.ranks) + recording.stray_processes} processes trained, and the job has a world size of "
            f"{recording.world_size}. Only the first process of each rank was judged."
        )
        yield Gap(reason, "Record one job in each command, and give each its own folder.")


def _lost_steps(recording: Recording) -> list[str]:
    """Return the steps that the recorder must have written on every rank. An ending need not list the contents."""
    settings, steps = recording.launches[0].settings, recording.steps
    last = steps[-1]
    if recording.is_orderly:
        last = max(max(rank.updates) for rank in recording.ranks)
    if any(ending and ending.how == "stopped" for ending in recording.endings):
        last = max(last, settings.steps or 0)
    last = min(last, FIRST_STEPS if settings.every else len(steps) + 1)
    return [f"step {number}" for number in range(1, last + 1) if number not in steps]


def _missing_steps(recording: Recording) -> Iterator[Gap]:
    steps, wanted = recording.steps, recording.launches[0].settings.steps or FIRST_STEPS
    if failed := next((rank for rank in recording.ranks if rank.error), None):
        why = failed.error.strip().rpartition("\n")[2]
        reason = f"The recorder gave up on rank {failed.process.rank}, and left the job alone: {why}."
        yield Gap(reason, f"Unless the disk was full, please report it, with the last line of {failed.path}.")
    elif recording.unrecorded and not recording.not_loaded:
        yield Gap(f"It was stopped, since its steps cannot be seen: {recording.unrecorded}.", _HOW_TO_BE_SEEN)
    elif not recording.is_orderly and (not steps or steps[-1] < wanted or None in recording.endings):
        ending = next(each for each in recording.endings if each is None or not each.is_orderly)
        when = f"Steps up to {steps[-1]} were" if steps else "No step was"
        unlock = "Mend the job, and run it again." if ending else f"Wait for it to end. Otherwise: {_COPY_AGAIN}"
        if ending is not None and ending.not_simulated:
            unlock = "Turn that off in the job's own options, or run it on a GPU."
        yield Gap(f"The job {how_it_ended(ending)}. {when} recorded on every rank.", unlock)
    elif not steps and recording.not_loaded:
        reason = f"The recorder could not be loaded into {recording.not_loaded}."
        yield Gap(reason, "The job needs Python 3.11 or later, torch 2.9 or later, and NumPy.")
    elif not any(rank.updates for rank in recording.ranks):
        yield Gap("No optimizer step was seen.", f"If its output does not say why: {_HOW_TO_BE_SEEN}")
    elif not steps:
        reason = f"There is no step of {name_ranks(recording.missing_ranks or [0])} of {recording.world_size}."
        yield Gap(reason, "If other nodes recorded them, copy their launch-* folders into this one, and compare it.")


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


def uninitialised(weights: Wholes, model: Model) -> Gap | None:
    """Return the gap, if the first step's weights hold what no initialisation gives."""
    is_garbage = weights.exists & ~(weights.norm <= _LARGEST_WEIGHT * np.sqrt(model.sizes))
    if not is_garbage.any():
        return None
    reason = (
        f"Its gradients are not finite, since the weights of {some(model.names(is_garbage))} were never initialised: "
        "before the first step, they hold NaN or whatever the memory held."
    )
    return Gap(reason, "Initialise or load every parameter after `to_empty` or `torch.empty`.")


def training_gaps(model: Model, has_gradients: bool) -> Iterator[Gap]:
    """Yield what shows that the recorded steps say nothing of training, or that their model is not understood."""
    if not has_gradients:
        reason = "Nothing was trained: in no recorded step did an optimizer get a finite gradient other than zero."
        yield Gap(reason, "Check that the optimizer holds the model's parameters, or record more steps.")
    elif not any(update.has_trained for rank in model.ranks for own in rank.updates.values() for update in own):
        unlock = "Check the learning rate. If it warms up from 0, record more steps."
        yield Gap("Nothing was trained: no recorded step changed a weight.", unlock)
    if doubtful := [param.name for param in model.params if param.is_doubtful]:
        reason = (
            f"Ranks hold equal weights and different gradients under {some(doubtful)}. They were taken for different "
            "tensors, but may be copies that are never summed."
        )
        yield Gap(reason, "Compare the job with one device, or say with --declare where its plain shards lie.")


def without_gradients(names: Sequence[str]) -> Gap:
    """Return the gap for parameters whose gradients were all zeros, which no fault would have changed."""
    reason = (
        f"The gradients of {some(names)} were zero in every step that was judged, so a fault in them would not show."
    )
    return Gap(reason, "Take more --steps. Freeze a parameter that never gets a gradient.")
