"""Finds what keeps one recording from being judged in full. None of it may pass for a green result."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core.text import name_ranks
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.snapshots import Wholes
from clipcheck.recording.reading import Recording
from clipcheck.recording.records import FIRST_STEPS, Ending, Gap
from clipcheck.reports.cause_text.phrases import some

_LARGEST_WEIGHT = 1e6


def how_it_ended(ending: Ending | None) -> str:
    """Return words such as 'failed with exit code 1'."""
    if ending is None:
        return "is still running, or its `record` was killed"
    if ending.not_simulated:
        return f"cannot run on simulated GPUs: {ending.not_simulated}"
    if ending.how == "failed":
        return f"failed with exit code {ending.code}"
    return {"timed out": "ran past --timeout", "interrupted": "was interrupted"}.get(ending.how, "ended")


def recording_gaps(recording: Recording) -> Iterator[Gap]:
    """Yield what is missing from the files."""
    steps, wanted = recording.steps, recording.launches[0].settings.steps or FIRST_STEPS
    if failed := next((rank for rank in recording.ranks if rank.error), None):
        why = failed.error.strip().rpartition("\n")[2]
        reason = f"The recorder gave up on rank {failed.process.rank}, and left the job alone: {why}."
        yield Gap(reason, f"Unless the disk was full, please report it, with the last line of {failed.path}.")
    elif not recording.is_orderly and (not steps or steps[-1] < wanted):
        ending = next(each for each in recording.endings if each is None or not each.is_orderly)
        when = f"Steps up to {steps[-1]} were" if steps else "No step was"
        unlock = "Mend the job, and run it again."
        if ending is not None and ending.not_simulated:
            unlock = "Turn that off in the job's own options, or run it on a GPU."
        yield Gap(f"The job {how_it_ended(ending)}. {when} recorded on every rank.", unlock)
    elif not steps and recording.not_loaded:
        reason = f"The recorder could not be loaded into {recording.not_loaded}."
        yield Gap(reason, "The job needs Python 3.11 or later, torch 2.9 or later, and NumPy.")
    elif not any(rank.updates for rank in recording.ranks):
        unlock = (
            "If its output does not say why: the job must call `step` on a torch.optim.Optimizer, in a Python process "
            "that inherits PYTHONPATH and CLIPCHECK_RECORDING. With ssh, a container or a cluster's queue, run "
            "`clipcheck record` on the far side."
        )
        yield Gap("No optimizer step was seen.", unlock)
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
