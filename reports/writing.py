"""Writes a results file: strict JSON, a line at a time, by one process."""

import codecs
import contextlib
import fcntl
import itertools
import re
from pathlib import Path

from clipcheck.core.errors import cannot_write, not_ours
from clipcheck.core.results import Line
from clipcheck.reports.encoding import to_json

FILE_NAME = "results.jsonl"
MERGED_MARK = ".merged"
"""The name of a file that marks a folder's results as merged from others, and so as safe to replace."""
_OUR_BEGINNINGS = {
    FILE_NAME: rb'\{(?=.*"kind":\s*"run")(?=.*"schema")',
    "report.md": rb"# clipcheck report",
    "report.html": rb"(?s).*<title>clipcheck report</title>",
    MERGED_MARK: rb"results.jsonl here was merged",
}


def _foreign_file(folder: Path) -> Path | None:
    """Return a file in the folder that has the name of one of a report's, and that no release of clipcheck wrote."""
    for name, beginning in _OUR_BEGINNINGS.items():
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                start = file.read(4096).removeprefix(codecs.BOM_UTF8).lstrip()
            if start and not re.match(beginning, start):
                return folder / name
    return None


def check_replaceable(folder: Path) -> None:
    """Raise `InputError` if a report in this folder would replace a file that is not clipcheck's."""
    try:
        foreign = _foreign_file(folder)
    except OSError as error:
        raise cannot_write(folder, error) from error
    if foreign is not None:
        raise not_ours(foreign)


def to_line(record: Line) -> str:
    """Return the record as one line of a results file."""
    return to_json(record) + "\n"


class ResultsWriter:
    """Claims a report folder. An earlier report there is kept until the first line is written.

    Call `check_replaceable` before the work starts. If the folder is taken by now, one inside it is used.
    """

    def __init__(self, folder: Path) -> None:
        for number in itertools.count(1):
            self.folder = folder if number == 1 else folder / f"run-{number}"
            self.path = self.folder / FILE_NAME
            try:
                if _foreign_file(self.folder):
                    continue
                self.folder.mkdir(parents=True, exist_ok=True)
                self._file = self.path.open("a", encoding="utf-8")
            except OSError as error:
                raise cannot_write(self.path, error) from error
            try:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # another run is writing here
                self._file.close()
                continue
            except OSError:
                pass  # a file system without locks
            break
        self.started = False

    def write(self, line: str) -> None:
        """Append a line. The first one replaces whatever report was in the folder."""
        try:
            if not self.started:
                for view in ("report.md", "report.html", MERGED_MARK):
                    (self.folder / view).unlink(missing_ok=True)
                if self.path.stat().st_size:
                    self._file.truncate(0)
                self.started = True
            self._file.write(line)
            self._file.flush()
        except OSError as error:
            raise cannot_write(self.path, error) from error

    def close(self) -> None:
        """Give up the folder, and remove the results file if nothing was written to it."""
        if not self._file.closed and self.path.is_file() and not self.path.stat().st_size:
            self.path.unlink()
        with contextlib.suppress(OSError):  # closing tries again a write that has failed, and been reported
            self._file.close()
