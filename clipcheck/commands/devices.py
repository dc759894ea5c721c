"""Decides whether a user's job gets simulated GPUs, and how many."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path

from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.commands.trying import say
from clipcheck.core.errors import InputError
from clipcheck.core.recording_format import COUNTED_GPUS_FILE, CPU_UNLESS_NEEDED, LOOKED_FOR_GPUS_FILE, Settings
from clipcheck.core.recordings import Recording
from clipcheck.judge.coverage.recordings import repeats_one_device
from clipcheck.recording import folders

USUAL_GPUS = 2
"""A script that starts a rank for each GPU then starts two."""
_MOST_GPUS = 8
_DEVICE_FILES = ("nvidia[0-9]*", "kfd", "dxg")
"""Those of NVIDIA's driver, of AMD's, and of Windows's under WSL."""
_NEEDS_GPUS = re.compile(r"cuda|nccl|gpu|accelerator|triton|flash_attn|bf16", re.IGNORECASE)
_NEEDS_MORE_GPUS = re.compile(r"gpus|devices|device.count", re.IGNORECASE)


def has_gpus() -> bool:
    """Return whether a job can see a GPU. The job may have another torch than clipcheck, so none is asked."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(any(Path("/dev").glob(pattern)) for pattern in _DEVICE_FILES)


def chosen_device(option: str | None, may_simulate: bool) -> str:
    """Return the `device` of a job's settings."""
    if option == "cuda" and not has_gpus():
        raise InputError("--device cuda: there is no GPU. Check CUDA_VISIBLE_DEVICES, or use --device sim.")
    return option or (CPU_UNLESS_NEEDED if may_simulate and not has_gpus() else "")


def _has_mark(recording: Recording, *names: str) -> bool:
    return any((launch / name).exists() for launch in folders.launches(recording.folder) for name in names)


def _gave_up(run: TrialRun) -> bool:
    ending = run.launched.ending
    return ending.how in ("failed", "finished") and not run.recording.steps and not ending.not_simulated


def needs_gpus(run: TrialRun) -> bool:
    """Return whether a job that ran on the CPU gave up for want of GPUs, or its processes each trained alone."""
    has_looked = _has_mark(run.recording, LOOKED_FOR_GPUS_FILE, COUNTED_GPUS_FILE)
    if _gave_up(run):
        return has_looked or bool(_NEEDS_GPUS.search(run.launched.tail))
    if run.launched.ending.how == "failed":  # in a later step, as when it logs the GPU's memory
        return bool(re.search(r"Error.*(cuda|nvidia)", run.launched.tail, re.IGNORECASE))
    return has_looked and (run.recording.stray_processes > 0 or repeats_one_device(run.recording))


def has_more_ranks_on_gpus(trials: Trials, run: TrialRun) -> bool:
    """Return whether a job that ran in one process on the CPU starts a rank on each GPU, if it sees some."""
    if run.recording.world_size != 1 or not _has_mark(run.recording, COUNTED_GPUS_FILE):
        return False
    name = run.recording.name
    say(f"{name} counted the GPUs, and ran in one process. Trying whether simulated GPUs give it more ranks.")
    settings = dataclasses.replace(run.settings, steps=1, device="sim")
    return trials.run(trials.new_folder(), name, run.command, settings, Instructions()).recording.world_size > 1


def with_enough_gpus(start: Callable[[Settings], TrialRun], settings: Settings) -> TrialRun:
    """Start a job, and once more with more simulated GPUs if it finds too few."""
    run = start(settings)
    is_counted_by_us = settings.device == "sim" and not os.environ.get("CUDA_VISIBLE_DEVICES")
    if is_counted_by_us and _gave_up(run) and _NEEDS_MORE_GPUS.search(run.launched.tail):
        say(f"It made no step, and may want more GPUs. Trying {_MOST_GPUS}.")
        return start(dataclasses.replace(settings, gpus=_MOST_GPUS))
    return run
