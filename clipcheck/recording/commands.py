"""The commands `record`, `compare` and `parity`. Each returns its exit code."""

import argparse
import dataclasses
import os
import sys
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clipcheck import known
from clipcheck.core import exit_codes
from clipcheck.core.causes import CauseKind
from clipcheck.core.errors import InputError
from clipcheck.core.results import BAD, End, Line
from clipcheck.recording import folders
from clipcheck.recording.declarations import read_declarations
from clipcheck.recording.judging.gaps import how_it_ended
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.launching import Launched, launch
from clipcheck.recording.options import commands_of, declarations_of
from clipcheck.recording.reading import Recording, read_recording
from clipcheck.recording.records import Declarations, Settings
from clipcheck.recording.results import describe_run, result_of
from clipcheck.recording.starting import initial_weights
from clipcheck.reports import reading, terminal, views, writing

RECORDINGS = "recordings"
"""`parity` keeps its recordings in this folder of the report's."""


def record(options: argparse.Namespace) -> int:
    """Record one job, and judge it by itself."""
    command = options.job[1:] if options.job[:1] == ["--"] else options.job
    if not command:
        raise InputError("give the job's command after `--`, as in `clipcheck record --out run -- python train.py`.")
    entries = known.read_entries(options.known)
    declared = read_declarations(options.declare) if options.declare else Declarations()
    settings = Settings(options.steps, options.every, options.clip, declared, options.keep_weights)
    if options.start_from:
        settings = _starting_from(settings, options.start_from, [options.out], options.timeout)
    launched = launch(options.out, command, settings, options.timeout, shows_output=True)
    code = _report(judge([read_recording(options.out)]), options.out, entries, options.words, bitwise=False)
    return code if launched.ending.is_orderly else _job_failed("The job", launched)


def compare(options: argparse.Namespace) -> int:
    """Judge recordings, each by itself and against the first."""
    entries = known.read_entries(options.known)
    paths = [options.reference, *options.others]
    recordings = [read_recording(path, name) for path, name in zip(paths, _names(paths), strict=True)]
    return _report(judge(recordings), options.report_dir, entries, options.words, options.bitwise)


def parity(options: argparse.Namespace) -> int:
    """Record several jobs, and compare them with the first."""
    commands, entries = commands_of(options.run), known.read_entries(options.known)
    declared = declarations_of(options.declare, list(commands))
    paths = {name: options.report_dir / RECORDINGS / name for name in commands}
    first = next(iter(commands))
    settings = Settings(options.steps, clip=options.clip, keep_weights=options.start_from == first)
    if options.start_from and options.start_from != first:
        if Path(options.start_from).resolve() == paths[first].resolve():
            settings = dataclasses.replace(settings, keep_weights=True)
        else:
            settings = _starting_from(settings, Path(options.start_from), list(paths.values()), options.timeout)
    launches: dict[str, Launched] = {}
    for name, command in commands.items():
        print(f"recording {name}: {command}", file=sys.stderr, flush=True)
        own = dataclasses.replace(settings, declared=declared[name])
        launches[name] = launch(paths[name], ["sh", "-c", command], own, options.timeout)
        if not launches[first].ending.is_orderly or launches[name].ending.how == "interrupted":
            break
        if settings.keep_weights and read_recording(paths[first]).steps:
            settings = dataclasses.replace(_starting_from(settings, paths[first], [], None), keep_weights=False)
    recordings = [read_recording(paths[name]) for name in launches]
    jobs = judge(recordings)
    failed = {name: each for name, each in launches.items() if not each.ending.is_orderly}
    if not failed and (options.measure or (options.measure is None and any(map(_may_be_rounding, jobs)))):
        jobs = judge(recordings) if _run_nudged(jobs, settings.start_from, options.timeout) else jobs
    code = _report(jobs, options.report_dir, entries, options.words, options.bitwise)
    return max((_job_failed(name, each) for name, each in failed.items()), default=code)


def judge(recordings: Sequence[Recording]) -> list[JudgedJob]:
    """Judge the first recording by itself, and the others against it too."""
    with np.errstate(all="ignore"):
        reference = JudgedJob(recordings[0], is_reference=len(recordings) > 1)
        others = [JudgedJob(each, reference) for each in recordings[1:]]
        shown = [job.comparer.shown.job.number for job in others if job.comparer and job.comparer.shown]
        reference.show(min(shown, default=0))
    return [reference, *others]


def _names(paths: Sequence[Path]) -> list[str]:
    """Return the names of the folders, with as much of their paths as tells them apart."""
    resolved = [path.resolve() for path in paths]
    if len(set(resolved)) < len(resolved):
        (twice, _), *_ = Counter(resolved).most_common()
        raise InputError(f"{twice} is given twice. Give each recording once.")
    names = [path.name for path in resolved]
    alike = [path for path in resolved if names.count(path.name) > 1]
    return [str(path.relative_to(os.path.commonpath(alike))) if path in alike else path.name for path in resolved]


def _starting_from(settings: Settings, source: Path, replaced: Sequence[Path], timeout: float | None) -> Settings:
    if source.resolve() in (path.resolve() for path in replaced):
        raise InputError(f"--start-from {source} is about to be replaced. Record into another folder.")
    return dataclasses.replace(settings, start_from=str(initial_weights(source, timeout)))


def _may_be_rounding(job: JudgedJob) -> bool:
    return job.comparer is not None and any(cause.kind is CauseKind.UNEXPLAINED for cause in job.comparer.causes)


def _run_nudged(jobs: Sequence[JudgedJob], start_from: str | None, timeout: float | None) -> bool:
    """Record the reference again, from weights that are moved by one rounding in the coarsest precision of any job."""
    reference = jobs[0].recording
    if jobs[0].first_outline is None:
        return False
    print(f"recording {reference.name} again from weights moved by one rounding", file=sys.stderr, flush=True)
    nudge = 2 * max(job.shown.step.precision.roundoff for job in jobs if job.shown)
    first = reference.launches[0]
    settings = dataclasses.replace(first.settings, steps=1, keep_weights=False, start_from=start_from, nudge=nudge)
    launch(reference.folder / folders.NUDGED, first.command, settings, timeout)
    return True


def _job_failed(name: str, launched: Launched) -> int:
    sys.stdout.flush()
    ending = f"The end of its output:\n{launched.tail}" if launched.tail else "It printed nothing."
    print(f"\n{name} {how_it_ended(launched.ending)}. {ending}", file=sys.stderr)
    return exit_codes.INTERRUPTED


def _report(
    jobs: Sequence[JudgedJob], folder: Path, entries: Sequence[known.Entry], words: Sequence[str], bitwise: bool
) -> int:
    """Write the results and the views, print the summary, and return the exit code."""
    started = time.monotonic()
    run = describe_run([job.recording for job in jobs], words, bitwise)
    matcher = known.Matcher(entries, run)
    with np.errstate(all="ignore"):
        results = [matcher.mark(result_of(job, bitwise)) for job in jobs]
    for result in results:
        matcher.observe(result)
    seconds = round(sum(result.seconds for result in results) + time.monotonic() - started, 2)
    passing = matcher.now_passing(lambda _: [result.id for result in results])
    end = End(seconds=seconds, now_passing=passing, loose_known=matcher.loose())
    writer = writing.Writer(folder)
    try:
        lines: list[Line] = [run, *results, end]
        for line in lines:
            writer.write(writing.to_line(line))
        written = reading.read([writer.path])
        paths = [writer.path, *views.write_views(written, writer.folder)]
    finally:
        writer.close()
    print("\n".join([*(line for line, _ in terminal.summary(written)), views.wrote(paths)]))
    if any(result.outcome in BAD for result in results):
        return exit_codes.FAILED
    return exit_codes.NOT_JUDGED if any(job.gaps for job in jobs) else exit_codes.PASSED
