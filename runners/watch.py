"""Decides from the ranks' heartbeats whether a job is stuck. It is pure, so it is tested without ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from clipcheck.runners.messages import Heartbeat

QUIET_HEARTBEATS = 10
"""Ranks are deadlocked once each unfinished one has sent this many heartbeats while idle inside a collective."""
BUSY_HEARTBEATS = 150
"""It takes this many where waiting burns CPU, as under NCCL, and so cannot be told from a slow transfer."""
IDLE_CPU_PER_HEARTBEAT = 0.006
"""An idle rank can use this many CPU seconds between two heartbeats, since gloo's threads poll."""


@dataclass
class _Track:
    latest: Heartbeat
    still: int = 0
    quiet: int = 0


class Watch:
    """Counts heartbeats, not seconds, so that a loaded machine slows the verdict and never changes it."""

    def __init__(self, timeout: float, patience: float = QUIET_HEARTBEATS, connect_seconds: float = 0.0) -> None:
        """Idle ranks are deadlocked after `patience` heartbeats, which may be infinite.

        Making process groups may take `connect_seconds` beyond the timeout, and is then never a deadlock.
        """
        self._patience = patience
        self._timeout = timeout
        self._connect_seconds = connect_seconds
        self._tracks: dict[int, _Track] = {}
        self._has_connected = False

    def record(self, rank: int, heartbeats: Sequence[Heartbeat]) -> None:
        """Take in all that a rank has sent since it was last read, and count it as progress if the rank has moved.

        They count as one, since the earlier may be from before its peers moved.
        """
        self._has_connected |= any(heartbeat.connecting for heartbeat in heartbeats)
        track, heartbeat = self._tracks.get(rank), heartbeats[-1]
        if track is None or track.latest.position != heartbeat.position:
            self.progress()
            self._tracks[rank] = _Track(heartbeat)
            return
        track.still += 1
        track.quiet = track.quiet + 1 if heartbeat.cpu - track.latest.cpu <= IDLE_CPU_PER_HEARTBEAT else 0
        track.latest = heartbeat

    def progress(self) -> None:
        """Restart every count: some rank has moved, so any other may be about to."""
        for track in self._tracks.values():
            track.still = track.quiet = 0

    def latest(self, rank: int) -> Heartbeat | None:
        """Return the rank's last heartbeat, or None if it has sent none."""
        track = self._tracks.get(rank)
        return track.latest if track else None

    def all_waiting(self, ranks: Collection[int]) -> bool:
        """Return whether each of these ranks stands still inside a collective."""
        tracks = [self._tracks.get(rank) for rank in ranks]
        return all(track and track.latest.collective and track.still for track in tracks)

    def deadlocked(self, ranks: Collection[int]) -> bool:
        """Return whether these ranks have all waited in collectives for long enough to call it a deadlock."""
        if not self.all_waiting(ranks):
            return False
        tracks = [self._tracks[rank] for rank in ranks]
        if self._connect_seconds and any(track.latest.connecting for track in tracks):
            return False
        busy_patience = max(self._patience, BUSY_HEARTBEATS)
        return all(t.quiet >= self._patience for t in tracks) or all(t.still >= busy_patience for t in tracks)

    def timed_out(self, elapsed: float) -> bool:
        """Return whether the job has run out of time. Time spent waiting for a core does not count."""
        starved = max((track.latest.starved for track in self._tracks.values()), default=0.0)
        allowance = self._connect_seconds if self._has_connected else 0.0
        return elapsed - starved > self._timeout + allowance
