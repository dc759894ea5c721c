"""`clipcheck parity`: runs each job for a few steps, makes the first follow it, and compares the two."""

import argparse
import contextlib
import dataclasses
from pathlib import Path

import numpy as np

from clipcheck import known
from clipcheck.aligning import probing
from clipcheck.aligning.comparison import Aligned, align
from clipcheck.aligning.records import Instructions
from clipcheck.aligning.trials import TrialRun, Trials
from clipcheck.commands import devices, reporting
from clipcheck.commands.options import commands_of, declarations_of
from clipcheck.commands.record import starting_from
from clipcheck.commands.trying import RECORDINGS, is_unfinished, more_steps, say
from clipcheck.core.causes import CauseKind
from clipcheck.core.recording_format import CPU_UNLESS_NEEDED, FIRST_STEPS, Settings
from clipcheck.core.secrets import masked
from clipcheck.recording import folders
from clipcheck.recording.coverage import not_judged_reasons
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.launching import Launched
from clipcheck.recording.reading import read_recording
from clipcheck.recording.together import judge
from clipcheck.reports import writing


class _NeedsGpus(Exception):
    """The job of this name cannot train as it is meant to on the CPU."""


def parity(options: argparse.Namespace) -> int:
    """Record the jobs, compare them with the first, and return the exit code."""
    entries = known.read_entries(options.known)
    device = devices.chosen_device(options.device, may_simulate=True)
    writing.check_replaceable(options.report_dir)
    steps = options.steps or FIRST_STEPS
    with contextlib.closing(Trials(options.timeout)) as trials, np.errstate(all="ignore"):
        try:
            runs = _Runs(options, trials, device, steps)
            jobs = runs.make()
        except _NeedsGpus as job:
            say(f"{job} needs GPUs, and this machine has none. Every job gets simulated GPUs.")
            device = "sim"
            runs = _Runs(options, trials, device, steps)
            jobs = runs.make()
        if options.steps is None and (more := more_steps(jobs)):
            runs = _Runs(options, trials, device, more)
            jobs = runs.make()
    for name, launched in runs.failed_followers.items():
        reporting.show_ending(name, launched)
    unfinished = []
    for judged, (name, launched) in zip(jobs, runs.launched.items(), strict=True):
        _show_suggested_declarations(judged)
        if is_unfinished(judged, launched):
            unfinished.append((name, launched))
    return reporting.report(jobs, options.report_dir, entries, options.words, options.bitwise, unfinished)


def _show_suggested_declarations(job: JudgedJob) -> None:
    path = job.recording.folder / folders.SUGGESTED_DECLARATIONS
    if any(str(path) == (reason.because or reason).path for reason in not_judged_reasons(job)):
        print(f"\n{path}, filled in as far as is known:\n\n{path.read_text(encoding='utf-8')}")


class _Runs:
    """Every run of one `parity` on one kind of device."""

    def __init__(self, options: argparse.Namespace, trials: Trials, device: str, steps: int) -> None:
        self._options, self._trials, self._steps = options, trials, steps
        self._commands = commands_of(options.run)
        self._declared = declarations_of(options.declare, list(self._commands))
        self._settings = Settings(
            steps, clip=options.clip, device=device, gpus=devices.USUAL_GPUS, policies=tuple(options.policy)
        )
        self._unaligned = Instructions() if device == "sim" or options.start_from else None
        """Without aligning, a job is a trial only if its weights are not what they would be without clipcheck."""
        self.folders = {name: options.report_dir / RECORDINGS / name for name in self._commands}
        for folder in self.folders.values():
            folders.check_replaceable(folder)
        self.launched: dict[str, Launched] = {}
        self.failed_followers: dict[str, Launched] = {}

    def make(self) -> list[JudgedJob]:
        """Record the reference, and then each job with the runs that its comparison needs. Return them judged."""
        first, *others = self._commands
        source, folder = self._options.start_from, self.folders[first]
        starts_from_first = bool(source) and (source == first or Path(source).resolve() == folder.resolve())
        if source and not starts_from_first:
            replaced = list(self.folders.values())
            self._settings = starting_from(self._settings, Path(source), replaced)
        with self._trials.store() as store:
            settings = dataclasses.replace(self._settings_of(first), keep_weights=starts_from_first, gpus=1)
            keeping = Instructions(turns_dropout_off=True, probes=True, store=str(store), room_for_steps=self._steps)
            reference = self._record(first, settings, keeping)
            if starts_from_first and reference.recording.steps:
                self._settings = starting_from(self._settings, folder, [])
                again = dataclasses.replace(reference.settings, start_from=self._settings.start_from)
                reference = dataclasses.replace(reference, settings=again)  # it may draw other weights each time
            for name in others if reference.launched.ending.is_orderly else ():
                with self._trials.store() as job_store:
                    self._make_job(name, reference, job_store)
                if self.launched[name].ending.how == "interrupted":
                    break
        for name, launched in self.launched.items():
            folders.note_further_runs(self.folders[name], launched.ending)
        return judge([read_recording(self.folders[name]) for name in self.launched])

    def _settings_of(self, name: str) -> Settings:
        return dataclasses.replace(self._settings, declared=self._declared[name])

    def _record(self, name: str, settings: Settings, aligned: Instructions) -> TrialRun:
        instructions = aligned if self._options.align else self._unaligned

        def start(settings: Settings) -> TrialRun:
            say(f"recording {name}: {masked(self._commands[name])}")
            return self._trials.run(
                self.folders[name], name, ["sh", "-c", self._commands[name]], settings, instructions
            )

        run = devices.with_enough_gpus(start, settings)
        self.launched[name] = run.launched
        if settings.device == CPU_UNLESS_NEEDED and devices.needs_gpus(run):
            raise _NeedsGpus(name)
        return run

    def _make_job(self, name: str, reference: TrialRun, store: Path) -> None:
        keeping = Instructions(turns_dropout_off=True, probes=True, store=str(store), keeps_later_weights=True)
        job = self._record(name, self._settings_of(name), keeping)
        if self._settings.device == CPU_UNLESS_NEEDED and devices.has_more_ranks_on_gpus(self._trials, job):
            raise _NeedsGpus(name)
        if not (job.launched.ending.is_orderly and job.recording.steps and reference.recording.steps):
            return
        aligned = Aligned(job, reference, Instructions())
        if self._options.align:
            aligned = align(self._trials, store, job, reference, lambda settings: self._record(name, settings, keeping))
        if aligned.failed is not None:
            self.failed_followers[f"As it followed {name}, {reference.recording.name}"] = aligned.failed.launched
        jobs = judge([reference.recording, read_recording(self.folders[name])])
        if self._options.measure is not False:
            self._measure(jobs, reference, aligned)
        if self._options.align and probing.probe_again(self._trials, aligned.job, jobs[1]):
            has_probe = folders.launches(reference.recording.folder / folders.PROBED)
            if not has_probe:
                probing.probe_again(self._trials, reference, JudgedJob(reference.recording, is_reference=True))

    def _measure(self, jobs: list[JudgedJob], reference: TrialRun, aligned: Aligned) -> None:
        """Record the reference again, from weights that are moved by one rounding in the coarser of two precisions."""
        compared = aligned.reference.recording
        if folders.launches(compared.folder / folders.NUDGED):
            return
        causes = jobs[1].comparer.diagnosis.causes if jobs[1].comparer else []
        may_be_rounding = any(cause.kind is CauseKind.UNEXPLAINED for cause in causes)
        if (self._options.measure or may_be_rounding) and jobs[0].first_outline is not None:
            say(f"recording {compared.name} again, from weights moved by one rounding")
            nudge = 2 * max(job.shown.step.precision.roundoff for job in jobs if job.shown)
            settings = dataclasses.replace(reference.settings, steps=1, keep_weights=False, nudge=nudge)
            folder = compared.folder / folders.NUDGED
            self._trials.run(folder, compared.name, reference.command, settings, aligned.instructions)
