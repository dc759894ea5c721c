"""Sees that a recorded job gets each signal once, as it would without clipcheck.

The job shares this process's group, so what a terminal or a scheduler sends to all reaches it directly. Only a signal
for this process alone is passed on. An idle process in the same group tells the two apart, by dying of the first kind.
"""

import signal
import subprocess
import time
from collections.abc import Sequence

from clipcheck.recording.guardian import PASSED_SIGNALS

_GATHERING_SECONDS = 0.2
"""A signal for many processes reaches them all within this time."""


class Signals:
    """Catches the signals that would end this process, until it is closed."""

    def __init__(self, command: Sequence[str]) -> None:
        self.has_interrupted = False
        """Whether SIGINT or SIGTERM has come."""
        self._command = command
        self._caught: set[int] = set()
        self._handlers = {number: signal.signal(number, self._catch) for number in PASSED_SIGNALS}
        self._witness = self._start_witness()

    def _catch(self, number: int, frame: object) -> None:
        self._caught.add(number)
        self.has_interrupted |= number in (signal.SIGINT, signal.SIGTERM)

    def _start_witness(self) -> subprocess.Popen:
        """It shows the job's command, so that whoever picks processes by that picks it too."""
        return subprocess.Popen(["sh", "-c", "read -r _", *self._command], stdin=subprocess.PIPE)

    def take_own(self) -> set[int]:
        """Return the signals that have come since the last call, unless the job was sent them too."""
        if not self._caught:
            return set()
        time.sleep(_GATHERING_SECONDS)
        caught, self._caught = self._caught, set()
        if self._witness.poll() is None:
            return caught
        self._witness.communicate()
        self._witness = self._start_witness()
        return set()

    def close(self) -> None:
        """Put the earlier handlers back."""
        self._witness.communicate()
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
