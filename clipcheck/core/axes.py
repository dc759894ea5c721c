"""Arranges a job's ranks along the axes that they named."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.core.geometry import Grid, order_of

OTHER_RANKS = "world"
"""The axis of the ranks that no named axis tells apart."""


class Arranged(NamedTuple):
    """Every rank, along some axes."""

    axes: tuple[str, ...]
    ranks: np.ndarray

    @property
    def grid(self) -> Grid:
        """Each axis with its size."""
        return tuple(zip(self.axes, self.ranks.shape, strict=True))


class JobAxes:
    """The axes that a job's ranks name. They may overlap, as those of a dense mesh and of an experts' mesh do."""

    def __init__(self, ranks: Sequence[Mapping[str, tuple[int, int]]]) -> None:
        """Each rank gives its index along each axis, and the size of that axis."""
        self._count = len(ranks)
        self._indices: dict[str, np.ndarray] = {}
        self.sizes: dict[str, int] = {}
        for axis, (_, size) in ranks[0].items():
            positions = [rank.get(axis, (0, 0)) for rank in ranks]
            if size > 1 and all(other == size and 0 <= index < size for index, other in positions):
                self._indices[axis], self.sizes[axis] = np.array([index for index, _ in positions]), size
        self.stages: list[int] = self._indices.get("pp", np.zeros(self._count, int)).tolist()
        self._arranged: dict[tuple[str, ...], Arranged] = {}

    def arranged(self, preferred: tuple[str, ...] = ()) -> Arranged:
        """Return the ranks along the pipeline, the preferred axes, and as many others as are independent of those."""
        if preferred not in self._arranged:
            self._arranged[preferred] = self._arrange(preferred)
        return self._arranged[preferred]

    def _arrange(self, preferred: tuple[str, ...]) -> Arranged:
        chosen: dict[str, np.ndarray] = {}
        cell, cells = np.zeros(self._count, int), 1
        for axis in dict.fromkeys(axis for axis in ("pp", *preferred, *self.sizes) if axis in self.sizes):
            finer, size = cell * self.sizes[axis] + self._indices[axis], self.sizes[axis]
            if (np.bincount(finer, minlength=cells * size) * cells * size == self._count).all():
                chosen[axis], cell, cells = self._indices[axis], finer, cells * size
        if cells < self._count:
            within = np.empty(self._count, int)
            within[np.argsort(cell, kind="stable")] = np.arange(self._count) % (self._count // cells)
            chosen[OTHER_RANKS] = within
        axes = sorted(chosen, key=lambda axis: -int(np.argmax(chosen[axis] == 1)))  # the fastest last
        ranks = np.zeros([int(chosen[axis].max()) + 1 for axis in axes], int)
        if axes:
            ranks[tuple(chosen[axis] for axis in axes)] = np.arange(self._count)
        return Arranged(tuple(axes), ranks)

    @property
    def grid(self) -> Grid:
        """The job's axes, if its ranks are numbered along them, and otherwise one axis."""
        arranged = self.arranged()
        return ((OTHER_RANKS, self._count),) if order_of(arranged.ranks) else arranged.grid
