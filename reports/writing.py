"""Writes a results file: strict JSON, a line at a time, by one process."""

import fcntl
import itertools
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clipcheck.core.errors import InputError
from clipcheck.core.results import End, Result, Run, to_object

FILE_NAME = "results.jsonl"
MERGED_MARK = ".merged"


def strict(value: Any) -> Any:
    """The same value with non-finite numbers as the strings "nan", "inf" and "-inf"."""
    if isinstance(value, float):
        return value if math.isfinite(value) else repr(float(value))
    if isinstance(value, list | tuple):
        return [strict(item) for item in value]
    if isinstance(value, dict) or (not isinstance(value, str | int | None) and isinstance(value, Mapping)):
        return {str(key): strict(item) for key, item in value.items()}
    return value


def to_line(record: Run | Result | End) -> str:
    return json.dumps(strict(to_object(record)), allow_nan=False, separators=(",", ":")) + "\n"


class Writer:
    """Claims a report folder. An earlier report there is kept until the first line is written."""

    def __init__(self, folder: Path) -> None:
        for number in itertools.count(1):
            self.folder = folder if number == 1 else folder / f"run-{number}"
            self.path = self.folder / FILE_NAME
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._file = self.path.open("a", encoding="utf-8")
            except OSError as error:
                raise InputError(f"cannot write {self.path}: {error.strerror}. Choose another folder.") from error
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
        if not self.started:
            self._file.truncate(0)
            for view in ("report.md", "report.html", MERGED_MARK):
                (self.folder / view).unlink(missing_ok=True)
            self.started = True
        self._file.write(line)
        self._file.flush()

    def close(self) -> None:
        if not self._file.closed and not self.path.stat().st_size:
            self.path.unlink()
        self._file.close()
