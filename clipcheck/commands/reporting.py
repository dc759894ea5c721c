"""Reports on judged jobs, and gives the exit code."""

import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from clipcheck import known
from clipcheck.core import exit_codes
from clipcheck.core.results import BAD, End, Line
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.launching import Launched
from clipcheck.recording.results import describe_run, result_of
from clipcheck.reports import reading, terminal, views, writing
from clipcheck.reports.remark_text import how_it_ended


def show_ending(name: str, launched: Launched) -> None:
    """Print how a job ended, and the end of its output."""
    ending = f"The end of its output:\n{launched.tail}" if launched.tail else "It printed nothing."
    print(f"\n{name} {how_it_ended(launched.ending)}. {ending}\n", file=sys.stderr, flush=True)


def report(
    jobs: Sequence[JudgedJob],
    folder: Path,
    entries: Sequence[known.Entry],
    words: Sequence[str],
    bitwise: bool = False,
    unfinished: Sequence[tuple[str, Launched]] = (),
) -> int:
    """Write the results and the views, print the summary, and return the exit code.

    The output of the jobs that ended too soon is shown first. What the simulator lacks is no failure of a job.
    """
    for name, launched in unfinished:
        show_ending(name, launched)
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
    writer = writing.ResultsWriter(folder)
    try:
        lines: list[Line] = [run, *results, end]
        for line in lines:
            writer.write(writing.to_line(line))
        written = reading.read([writer.path])
        paths = [writer.path, *views.write_views(written, writer.folder)]
    finally:
        writer.close()
    terminal.show([*terminal.summary(written), (views.wrote(paths), "")])
    if any(not (job.ending.is_orderly or job.ending.not_simulated) for _, job in unfinished):
        return exit_codes.INTERRUPTED
    if any(result.outcome in BAD for result in results):
        return exit_codes.FAILED
    return exit_codes.NOT_JUDGED if any(result.is_unjudged_job for result in results) else exit_codes.PASSED
