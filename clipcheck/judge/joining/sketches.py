"""The sketches of a snapshot's rows. They are most of a recording, so they stay in its files until they are used."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.pieces import SIDE

_ROWS_AT_ONCE = 1000


def lengths(sketches: np.ndarray) -> np.ndarray:
    """Return the norm that each sketch suggests of its tensor."""
    return np.sqrt(dot_products(sketches, sketches)) / SIDE


def dot_products(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """Return that of each pair of sketches, in float64."""
    return np.einsum("ij,ij->i", these, those, dtype=float)


def in_chunks(rows: np.ndarray) -> Iterator[np.ndarray]:
    """Yield the numbers of some rows, as many at a time as should have their sketches in memory."""
    for start in range(0, len(rows), _ROWS_AT_ONCE):
        yield rows[start : start + _ROWS_AT_ONCE]


class Source(NamedTuple):
    """Consecutive sketches, such as those of one block."""

    read: Callable[[int, int], np.ndarray]
    """It returns those from one position up to another."""
    factor: float = 1.0


@dataclass(frozen=True, eq=False)
class Sketches:
    """Indexing it with the numbers of some rows reads their sketches."""

    sources: Sequence[Source]
    source: np.ndarray
    position: np.ndarray
    """For each row, the number of its source and its place there."""
    is_wide: bool = False
    """Whether they are stored in float64, and not in float32."""

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, rows: np.ndarray) -> np.ndarray:
        """Return a new array in float64."""
        sketches = np.empty((len(rows), SIDE * SIDE))
        for places, values in self._by_source(rows):
            sketches[_as_slice(places)] = values
        return sketches

    def _by_source(self, rows: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the places among the rows that each source has, and their sketches."""
        order = np.argsort(self.source[rows], kind="stable")
        numbers, all_positions = self.source[rows[order]], self.position[rows[order]]
        for start, stop in itertools.pairwise([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(rows)]):
            places, positions = order[start:stop], all_positions[start:stop]
            read, factor = self.sources[numbers[start]]
            first = int(positions.min())
            values = read(first, int(positions.max()) + 1)[_as_slice(positions - first)]
            yield places, values if factor == 1 else values * np.float64(factor)

    def sums(self, rows: np.ndarray, keys: np.ndarray, count: int) -> np.ndarray:
        """Return, for each key below `count`, the sum of those of the rows that have it."""
        totals = np.zeros((count, SIDE * SIDE))
        for places, values in self._by_source(rows):
            own_keys = _as_slice(keys[places])
            if isinstance(own_keys, slice) or np.bincount(own_keys).max() == 1:  # no key comes twice
                totals[own_keys] += values
            else:
                np.add.at(totals, own_keys, values)
        return totals

    def only(self, rows: np.ndarray) -> "Sketches":
        """Return those that a mask selects."""
        return dataclasses.replace(self, source=self.source[rows], position=self.position[rows])

    def followed_by(self, other: "Sketches") -> "Sketches":
        """Return these, and then the other's."""
        return Sketches(
            (*self.sources, *other.sources),
            np.concatenate([self.source, other.source + len(self.sources)]),
            np.concatenate([self.position, other.position]),
            self.is_wide or other.is_wide,
        )

    def times(self, factor: float) -> "Sketches":
        """Return those of a multiple of the tensors."""
        return dataclasses.replace(self, sources=[Source(read, earlier * factor) for read, earlier in self.sources])

    def replaced(self, rows: np.ndarray, keys: np.ndarray, values: np.ndarray) -> "Sketches":
        """Return these, where each of some rows has the value at its key instead."""
        source, position = self.source.copy(), self.position.copy()
        source[rows], position[rows] = len(self.sources), keys
        given = Source(lambda start, stop: values[start:stop])
        return Sketches((*self.sources, given), source, position, self.is_wide)


def _as_slice(indices: np.ndarray) -> np.ndarray | slice:
    """A slice needs no copy, and indices are most often consecutive."""
    return slice(indices[0], indices[-1] + 1) if (indices[1:] - indices[:-1] == 1).all() else indices
