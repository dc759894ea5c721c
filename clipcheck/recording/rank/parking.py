"""Holds a rank that has made its last step, until `record` kills it. None of the script's own code runs again."""

import contextlib
import gc
import io
import os
import signal
import sys
import time
from pathlib import Path
from typing import NoReturn

from clipcheck.core.recording_format import ENDING_FILE, LAUNCH_FILE
from clipcheck.recording.rank.writing import RankWriter

_SILENT_SECONDS = 120


def park(writer: RankWriter) -> NoReturn:
    """Wait to be stopped. Ending here would break the collectives of ranks that are still in the last step."""
    try:
        _flush_files()
        with contextlib.suppress(ValueError):  # a handler might save this barely trained model over a checkpoint
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        writer.mark("parked")
        _wait_for_the_end(writer.folder)
    finally:
        os._exit(0)


def _flush_files() -> None:
    """The script's logs keep what it has written so far."""
    files = [thing for thing in gc.get_objects() if type(thing) in (io.TextIOWrapper, io.BufferedWriter)]
    for file in (sys.stdout, sys.stderr, *files):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            file.flush()


def _wait_for_the_end(launch: Path) -> None:
    """`record` cannot kill a rank on another node. That rank sees it end, or fall silent."""
    last_beat, heard = 0.0, time.monotonic()
    while not (launch / ENDING_FILE).exists() and time.monotonic() < heard + _SILENT_SECONDS:
        if (beat := (launch / LAUNCH_FILE).stat().st_mtime) != last_beat:
            last_beat, heard = beat, time.monotonic()
        time.sleep(1)
