"""Keeps pools warm between jobs."""

from collections.abc import Callable, Hashable

from clipcheck.runners.pool import Pool

MOST_IDLE_RANKS = 48


class Pools:
    """Keeps a pool only while work for it is likely to come, since idle ranks cost CPU (gloo polls).

    Jobs normally arrive grouped by key, and a pool is closed as soon as another is asked for. A key that
    comes back after that shows that the jobs are interleaved, and its pool is then kept.
    """

    def __init__(self, only_one: bool = False) -> None:
        """Pools that lease GPUs are kept one at a time: to wait for more while holding some could deadlock."""
        self._only_one = only_one
        self._open: dict[Hashable, Pool] = {}
        self._retired: set[Hashable] = set()

    def get(self, key: Hashable, start: Callable[[], Pool]) -> Pool:
        """Return the usable pool that has this key, or else the one that `start` makes."""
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
            is_crowded = sum(pool.size for pool in self._open.values()) > MOST_IDLE_RANKS
            if self._only_one or is_crowded or key not in self._retired:
                self._retired.add(key)
                self._open.pop(key).close()

    def close(self) -> None:
        """End the ranks of every pool."""
        while self._open:
            self._open.popitem()[1].close()
