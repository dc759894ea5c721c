"""`clipcheck record`: watches one run of a job, and judges it by itself."""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from clipcheck import known
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import Trials
from clipcheck.commands import devices, reporting
from clipcheck.commands.options import command_of
from clipcheck.core.errors import InputError
from clipcheck.core.recording_format import Settings
from clipcheck.recording.declarations import read_declarations
from clipcheck.recording.starting import initial_weights
from clipcheck.recording.together import judge
from clipcheck.reports import writing


def record(options: argparse.Namespace) -> int:
    """Record one job, and return the exit code."""
    command = command_of(options.job, "clipcheck record --out run")
    entries = known.read_entries(options.known)
    declared = read_declarations(*options.declare)
    writing.check_replaceable(options.out)
    device = devices.chosen_device(options.device, may_simulate=False)
    settings = Settings(options.steps, options.every, options.clip, declared, options.keep_weights)
    settings = dataclasses.replace(settings, device=device, gpus=devices.USUAL_GPUS, policies=tuple(options.policy))
    if options.start_from:
        settings = starting_from(settings, options.start_from, [options.out])

    # A job that runs to its end keeps its checkpoints, whatever it was given.
    instructions = Instructions() if options.steps and (device == "sim" or options.start_from) else None
    with contextlib.closing(Trials(options.timeout, is_in_front=True)) as trials:
        start = functools.partial(trials.run, options.out, "", command, instructions=instructions)
        run = devices.with_enough_gpus(start, settings)
    unfinished = [] if run.launched.ending.is_orderly else [("The job", run.launched)]
    return reporting.report(judge([run.recording]), options.out, entries, options.words, unfinished=unfinished)


def starting_from(settings: Settings, source: Path, replaced: Sequence[Path]) -> Settings:
    """Return the settings of a job that loads the initial weights of a recording, which must outlast it."""
    if source.resolve() in (path.resolve() for path in replaced):
        raise InputError(f"--start-from {source} is about to be replaced. Record into another folder.")
    return dataclasses.replace(settings, start_from=str(initial_weights(source)))
