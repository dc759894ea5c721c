"""`clipcheck check`: runs one job for a few steps and a probe, and judges it with no reference."""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from clipcheck import known
from clipcheck.aligning import probing
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.commands import devices, reporting, trying
from clipcheck.commands.options import command_of
from clipcheck.commands.record import starting_from
from clipcheck.core.recording_format import CPU_UNLESS_NEEDED, FIRST_STEPS, Settings
from clipcheck.core.secrets import masked_command
from clipcheck.recording import folders
from clipcheck.recording.declarations import read_declarations
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.reading import read_recording
from clipcheck.recording.together import judge
from clipcheck.reports import writing

NAME = "job"


def check(options: argparse.Namespace) -> int:
    """Run the job, judge it, and return the exit code."""
    command = command_of(options.job, "clipcheck check")
    entries = known.read_entries(options.known)
    folder = options.report_dir / trying.RECORDINGS / NAME
    writing.check_replaceable(options.report_dir)
    folders.check_replaceable(folder)
    settings = Settings(
        options.steps or FIRST_STEPS,
        clip=options.clip,
        declared=read_declarations(*options.declare),
        device=devices.chosen_device(options.device, may_simulate=True),
        gpus=devices.USUAL_GPUS,
        policies=tuple(options.policy),
    )
    if options.start_from:
        settings = starting_from(settings, options.start_from, [folder])
    with contextlib.closing(Trials(options.timeout)) as trials, np.errstate(all="ignore"):
        run, job = _run(trials, folder, command, settings, options.align)
        if options.steps is None and (steps := trying.more_steps([job])):
            run, job = _run(trials, folder, command, dataclasses.replace(run.settings, steps=steps), options.align)
    unfinished = [("The job", run.launched)] if trying.is_unfinished(job, run.launched) else []
    return reporting.report([job], options.report_dir, entries, options.words, unfinished=unfinished)


def _run(
    trials: Trials, folder: Path, command: list[str], settings: Settings, probes: bool
) -> tuple[TrialRun, JudgedJob]:
    def start(settings: Settings) -> TrialRun:
        trying.say(f"recording {masked_command(command)}")
        return trials.run(folder, NAME, command, settings, Instructions(probes=probes))

    run = devices.with_enough_gpus(start, settings)
    if settings.device == CPU_UNLESS_NEEDED and (
        devices.needs_gpus(run) or devices.has_more_ranks_on_gpus(trials, run)
    ):
        trying.say("It needs GPUs, and this machine has none. It gets simulated GPUs.")
        run = devices.with_enough_gpus(start, dataclasses.replace(settings, device="sim"))
    (job,) = judge([run.recording])
    if probes and probing.probe_again(trials, run, job):
        folders.note_further_runs(folder, run.launched.ending)
        (job,) = judge([read_recording(folder, NAME)])
    return run, job
