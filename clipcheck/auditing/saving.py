"""Puts an audit into a results file, in the place of an earlier one of the same name."""

import contextlib
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from clipcheck.core.results import End, Result, Run
from clipcheck.core.text_files import read_text
from clipcheck.reports import reading
from clipcheck.reports.writing import to_line


def save_audit(file: Path, run: Run, result: Result) -> None:
    """Write the audit. The file's other runs keep their lines, and a failure loses nothing."""
    file = file.resolve()
    file.parent.mkdir(parents=True, exist_ok=True)
    lines = to_line(run) + to_line(result) + to_line(End(seconds=result.seconds))
    with _locked(file.parent):
        reading.check_appendable(file)
        kept = ""
        if file.exists() and file.stat().st_size:
            kept = "".join(text for text, held in _sections(file) if held != {(result.impl, result.id)})
        new = file.with_name(f".{file.name}.{os.getpid()}")
        try:
            new.write_text(kept + lines, encoding="utf-8")
            if file.exists():
                shutil.copymode(file, new)
            new.replace(file)
        finally:
            new.unlink(missing_ok=True)


def _sections(file: Path) -> list[tuple[str, set[tuple[str, str]]]]:
    """Return the text of each run in the file, with the implementation and id of each of its results."""
    held = [{(each.impl, each.id) for each in section.results} for section in reading.read([file]).sections]
    texts: list[list[str]] = []
    for line in filter(str.strip, read_text(file).split("\n")):
        if '"run"' in line and json.loads(line.removeprefix("\ufeff"))["kind"] == "run":
            texts.append([])
        texts[-1].append(line + "\n")
    return list(zip(map("".join, texts), held, strict=True))


@contextlib.contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Keep other jobs from saving into the folder meanwhile, where its file system has locks."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
