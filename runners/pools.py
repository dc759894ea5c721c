"""Keeps pools warm between jobs."""

from collections.abc import Callable, Hashable

from clipcheck.runners.pool import Pool

MOST_IDLE_RANKS = 48


class Pools:
    """Idle ranks cost CPU (gloo polls), so a pool is kept only while work for it is likely to come.

    Jobs normally arrive grouped by key, and a pool is closed as soon as another is asked for. A key that
    comes back after that shows that the jobs are interleaved, and its pool is then kept.
    """

    def __init__(self, only_one: bool = False) -> None:
        """Pools that lease GPUs are kept one at a time: to wait for more while holding some could deadlock."""
        self._only_one = only_one
        self._open: dict[Hashable, Pool] = {}
        self._retired: set[Hashable] = set()

    def get(self, key: Hashable, start: Callable[[], Pool]) -> Pool:
        pool = self._open.pop(key, None)
        if pool is not None and not pool.usable:
            pool.close()
            pool = None
        if pool is None:
            self._make_room()
            pool = start()
        self._open[key] = pool
        return pool

    def _make_room(self) -> None:
        for key in list(self._open):  # least recently used first
            crowded = sum(pool.size for pool in self._open.values()) > MOST_IDLE_RANKS
            if self._only_one or crowded or key not in self._retired:
                self._retired.add(key)
                self._open.pop(key).close()

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1].close()
