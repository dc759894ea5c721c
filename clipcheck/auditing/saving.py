"""Puts an audit into a results file, in the place of an earlier one of the same name."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from clipcheck.core.errors import InputError
from clipcheck.core.results import End, Result, Run
from clipcheck.core.text_files import write_whole
from clipcheck.reports import reading
from clipcheck.reports.writing import to_line


def save_audit(file: Path, run: Run, result: Result) -> None:
    """Write the audit. The file's other runs keep their lines, and a failure loses nothing."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    with _locked(file.parent):
        kept = _other_lines(file, result) if file.exists() and file.stat().st_size else []
        write_whole(file, [*kept, to_line(run), to_line(result), to_line(End(seconds=result.seconds))])


def _other_lines(file: Path, audit: Result) -> list[str]:
    """Return the lines of a results file as they are, without those of a run that holds only this audit."""
    earlier = reading.read([file])
    if earlier.warnings:
        raise InputError(f"{file} is not a whole results file, so nothing was added to it. Choose another path.")
    lines = []
    for section in earlier.sections:
        if {(result.impl, result.id) for result in section.results} != {(audit.impl, audit.id)}:
            lines += [f"{line}\n" for line in section.lines]
    return lines


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other jobs from saving into the folder meanwhile, where its file system has locks. No lock file is left."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
