"""Decides from the ranks' pulses whether a job is stuck. Pure, so it is tested without ranks."""

from collections.abc import Collection
from dataclasses import dataclass

from clipcheck.runners.messages import Heartbeat

QUIET_PULSES = 10
"""Pulses from every unfinished rank, all idle inside collectives, that make a deadlock."""
BUSY_PULSES = 150
"""The same, where waiting burns CPU (NCCL spins) and so cannot be told from a slow transfer."""
IDLE_CPU_PER_PULSE = 0.006
"""CPU seconds between two pulses that an idle rank can use: gloo's threads poll."""


@dataclass
class _Track:
    latest: Heartbeat
    still: int = 0
    quiet: int = 0


class Watch:
    """Counts pulses, not seconds, so that a loaded machine slows the verdict and never changes it."""

    def __init__(self, timeout: float, patience: float = QUIET_PULSES, connect_seconds: float = 0.0) -> None:
        """Idle ranks are deadlocked after `patience` pulses, which may be infinite.

        Making process groups may take `connect_seconds` beyond the timeout, and is then never a deadlock.
        """
        self._patience = patience
        self._timeout = timeout
        self._connect_seconds = connect_seconds
        self._tracks: dict[int, _Track] = {}
        self._has_connected = False

    def record(self, rank: int, pulse: Heartbeat) -> None:
        self._has_connected |= pulse.connecting
        track = self._tracks.get(rank)
        if track is None or track.latest.position != pulse.position:
            self.progress()
            self._tracks[rank] = _Track(pulse)
            return
        track.still += 1
        track.quiet = track.quiet + 1 if pulse.cpu - track.latest.cpu <= IDLE_CPU_PER_PULSE else 0
        track.latest = pulse

    def progress(self) -> None:
        """Some rank moved, so any other may be about to."""
        for track in self._tracks.values():
            track.still = track.quiet = 0

    def latest(self, rank: int) -> Heartbeat | None:
        track = self._tracks.get(rank)
        return track.latest if track else None

    def all_waiting(self, ranks: Collection[int]) -> bool:
        tracks = [self._tracks.get(rank) for rank in ranks]
        return all(track and track.latest.collective and track.still for track in tracks)

    def deadlocked(self, ranks: Collection[int]) -> bool:
        if not self.all_waiting(ranks):
            return False
        tracks = [self._tracks[rank] for rank in ranks]
        if self._connect_seconds and any(track.latest.connecting for track in tracks):
            return False
        busy_patience = max(self._patience, BUSY_PULSES)
        return all(t.quiet >= self._patience for t in tracks) or all(t.still >= busy_patience for t in tracks)

    def timed_out(self, elapsed: float) -> bool:
        """Time spent waiting for a core does not count against the limit."""
        starved = max((track.latest.starved for track in self._tracks.values()), default=0.0)
        allowance = self._connect_seconds if self._has_connected else 0.0
        return elapsed - starved > self._timeout + allowance
