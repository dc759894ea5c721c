"""`clipcheck parity`: runs each job for a few steps, makes the first follow it, and compares the two."""

import argparse
import contextlib
import dataclasses
import sys
from pathlib import Path

import numpy as np

from clipcheck import known
from clipcheck.aligning.comparison import Aligned, align
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import Run, Trials
from clipcheck.commands import devices, reporting
from clipcheck.commands.options import commands_of, declarations_of
from clipcheck.commands.record import starting_from
from clipcheck.core.causes import CauseKind
from clipcheck.recording import folders
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.judging.together import judge
from clipcheck.recording.launching import Launched
from clipcheck.recording.reading import read_recording
from clipcheck.recording.records import CPU_UNLESS_NEEDED, Settings

RECORDINGS = "recordings"
"""The recordings are kept in this folder of the report's."""


class _NeedsGpus(Exception):
    """The job of this name cannot train as it is meant to on the CPU."""


def parity(options: argparse.Namespace) -> int:
    """Record the jobs, compare them with the first, and return the exit code."""
    entries = known.read_entries(options.known)
    device = devices.chosen_device(options.device, may_simulate=True)
    with contextlib.closing(Trials(options.timeout)) as trials, np.errstate(all="ignore"):
        try:
            runs = _Runs(options, trials, device)
            runs.make()
        except _NeedsGpus as job:
            _say(f"{job} needs GPUs, and this machine has none. Every job gets simulated GPUs.")
            runs = _Runs(options, trials, "sim")
            runs.make()
    jobs = judge([read_recording(runs.folders[name]) for name in runs.launched])
    code = reporting.report(jobs, options.report_dir, entries, options.words, options.bitwise)
    for name, launched in runs.failed_followers.items():
        reporting.show_ending(name, launched)
    unfinished = {}
    for judged, (name, launched) in zip(jobs, runs.launched.items(), strict=True):
        _show_suggested_declarations(judged)
        if not launched.ending.is_orderly or (judged.gaps and len(judged.recording.steps) < options.steps):
            unfinished[name] = launched
    return reporting.with_endings(code, unfinished)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _show_suggested_declarations(job: JudgedJob) -> None:
    path = job.recording.folder / folders.SUGGESTED_DECLARATIONS
    if any(str(path) in gap.unlock for gap in job.gaps):
        print(f"\n{path}, filled in as far as is known:\n\n{path.read_text(encoding='utf-8')}")


class _Runs:
    """Every run of one `parity` on one kind of device."""

    def __init__(self, options: argparse.Namespace, trials: Trials, device: str) -> None:
        self._options, self._trials = options, trials
        self._commands = commands_of(options.run)
        self._declared = declarations_of(options.declare, list(self._commands))
        self._settings = Settings(options.steps, clip=options.clip, device=device, gpus=devices.USUAL_GPUS)
        self._unaligned = Instructions() if device == "sim" or options.start_from else None
        """Without aligning, a job is a trial only if its weights are not what they would be without clipcheck."""
        self.folders = {name: options.report_dir / RECORDINGS / name for name in self._commands}
        self.launched: dict[str, Launched] = {}
        self.failed_followers: dict[str, Launched] = {}

    def make(self) -> None:
        """Record the reference, and then each job with the runs that its comparison needs."""
        first, *others = self._commands
        source, folder = self._options.start_from, self.folders[first]
        starts_from_first = bool(source) and (source == first or Path(source).resolve() == folder.resolve())
        if source and not starts_from_first:
            replaced = list(self.folders.values())
            self._settings = starting_from(self._settings, Path(source), replaced, self._options.timeout)
        with self._trials.store() as store:
            settings = dataclasses.replace(self._settings_of(first), keep_weights=starts_from_first, gpus=1)
            keeping = Instructions(turns_dropout_off=True, store=str(store), room_for_steps=self._options.steps)
            reference = self._record(first, settings, keeping)
            if starts_from_first and reference.recording.steps:
                self._settings = starting_from(self._settings, folder, [], None)
            for name in others if reference.launched.ending.is_orderly else ():
                with self._trials.store() as job_store:
                    self._make_job(name, reference, job_store)
                if self.launched[name].ending.how == "interrupted":
                    break

    def _settings_of(self, name: str) -> Settings:
        return dataclasses.replace(self._settings, declared=self._declared[name])

    def _record(self, name: str, settings: Settings, aligned: Instructions) -> Run:
        instructions = aligned if self._options.align else self._unaligned

        def start(settings: Settings) -> Run:
            _say(f"recording {name}: {self._commands[name]}")
            return self._trials.run(
                self.folders[name], name, ["sh", "-c", self._commands[name]], settings, instructions
            )

        run = devices.with_enough_gpus(start, settings)
        self.launched[name] = run.launched
        if settings.device == CPU_UNLESS_NEEDED and devices.needs_gpus(run):
            raise _NeedsGpus(name)
        return run

    def _make_job(self, name: str, reference: Run, store: Path) -> None:
        keeping = Instructions(turns_dropout_off=True, store=str(store), keeps_later_weights=True)
        job = self._record(name, self._settings_of(name), keeping)
        if self._settings.device == CPU_UNLESS_NEEDED and devices.may_want_more_ranks(job):
            self._count_ranks_on_gpus(job)
        if not (job.launched.ending.is_orderly and job.recording.steps and reference.recording.steps):
            return
        aligned = Aligned(reference, Instructions())
        if self._options.align:
            aligned = align(self._trials, store, job, reference, lambda settings: self._record(name, settings, keeping))
        if aligned.failed is not None:
            self.failed_followers[f"As it followed {name}, {reference.recording.name}"] = aligned.failed.launched
        if self._options.measure is not False:
            self._measure(name, reference, aligned)

    def _count_ranks_on_gpus(self, job: Run) -> None:
        name = job.recording.name
        _say(f"{name} counted the GPUs, and ran in one process. Trying whether simulated GPUs give it more ranks.")
        settings = dataclasses.replace(job.settings, steps=1, device="sim")
        run = self._trials.run(self._trials.new_folder(), name, job.command, settings, Instructions())
        if run.recording.world_size > 1:
            raise _NeedsGpus(name)

    def _measure(self, name: str, reference: Run, aligned: Aligned) -> None:
        """Record the reference again, from weights that are moved by one rounding in the coarser of two precisions."""
        compared = aligned.reference.recording
        if folders.launches(compared.folder / folders.NUDGED):
            return
        jobs = judge([reference.recording, read_recording(self.folders[name])])
        causes = jobs[1].comparer.causes if jobs[1].comparer else []
        may_be_rounding = any(cause.kind is CauseKind.UNEXPLAINED for cause in causes)
        if (self._options.measure or may_be_rounding) and jobs[0].first_outline is not None:
            _say(f"recording {compared.name} again, from weights moved by one rounding")
            nudge = 2 * max(job.shown.step.precision.roundoff for job in jobs if job.shown)
            settings = dataclasses.replace(reference.settings, steps=1, keep_weights=False, nudge=nudge)
            folder = compared.folder / folders.NUDGED
            self._trials.run(folder, compared.name, reference.command, settings, aligned.instructions)
