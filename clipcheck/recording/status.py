"""Shows how far a job is, while its own output is hidden."""

import re
import sys
import time
from pathlib import Path

from clipcheck.core.recording_format import HOOKED_FILE

_UPDATE = re.compile(rb'^\{"update":\{"step":(\d+)', re.MULTILINE)
_SECONDS_BETWEEN_LINES = 20
"""A log gets a line when the state changes, and after this long without one."""


class JobStatus:
    """A terminal gets one line that is kept up to date."""

    def __init__(self, name: str, folder: Path, steps: int) -> None:
        self._name, self._folder, self._steps = name, folder, steps
        self._started = self._shown_at = time.monotonic()
        self._shown = "starting"
        self._log: Path | None = None
        self._offset = self._finished = 0

    def _read_finished_steps(self, log: Path) -> None:
        with log.open("rb") as file:
            file.seek(self._offset)
            lines = file.read().rpartition(b"\n")[0]
        self._offset += len(lines)
        self._finished = max([self._finished, *map(int, _UPDATE.findall(lines))])

    def state(self) -> str:
        """Return what the job is doing, going by one of its ranks."""
        self._log = self._log or min(self._folder.glob("rank-*.jsonl"), default=None)
        if self._log is None:
            return "still starting: torch is loaded" if (self._folder / HOOKED_FILE).exists() else "starting"
        if self._log.with_suffix(".done").exists():
            return "stopping"
        if self._log.with_suffix(".probing").exists():
            return "the probe step"
        self._read_finished_steps(self._log)
        step = self._finished + 1
        return f"step {step} of {self._steps}" if step <= self._steps else f"step {step}"

    def show(self) -> None:
        """Call this often."""
        state, now = self.state(), time.monotonic()
        line = f"  {self._name}: {state} ({now - self._started:.0f} s)"
        if sys.stderr.isatty():
            print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
        elif state != self._shown or now > self._shown_at + _SECONDS_BETWEEN_LINES:
            print(line, file=sys.stderr, flush=True)
            self._shown, self._shown_at = state, now

    def close(self) -> None:
        """Clear the terminal's line."""
        if sys.stderr.isatty():
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
