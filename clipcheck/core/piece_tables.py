"""The pieces of a recording's ranks, as columns. A thousand ranks have a million pieces, which repeat one another."""

import dataclasses
import operator
from collections.abc import Hashable, Iterator, Sequence

import numpy as np

from clipcheck.core.pieces import Piece

region_of = operator.attrgetter("shape", "runs", "span")
"""Returns a key that is equal for pieces which hold the same elements."""
_kind_of = operator.attrgetter(
    *(field.name for field in dataclasses.fields(Piece) if field.name not in ("runs", "span"))
)


class PieceCatalogue:
    """Numbers the regions of one recording's pieces, and their kinds: all that a piece says but its region."""

    def __init__(self) -> None:
        self.kinds: list[Piece] = []
        self.regions: list[Piece] = []
        """The first piece of each."""
        self._kind_numbers: dict[Hashable, int] = {}
        self._region_numbers: dict[Hashable, int] = {}

    def table(self, pieces: Sequence[Piece]) -> "PieceTable":
        """Return the table of one rank's pieces."""
        kinds = _numbers(pieces, list(map(_kind_of, pieces)), self._kind_numbers, self.kinds)
        regions = _numbers(pieces, list(map(region_of, pieces)), self._region_numbers, self.regions)
        return PieceTable(self, kinds, regions)


def _numbers(
    pieces: Sequence[Piece], keys: Sequence[Hashable], numbers: dict[Hashable, int], firsts: list[Piece]
) -> np.ndarray:
    """Return the number of each key. A new one gets the next, and its piece joins `firsts`."""
    found = np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.int32)
    new, places = np.unique(found, return_index=True)
    firsts += [pieces[place] for place in places[new >= len(firsts)].tolist()]
    return found


@dataclasses.dataclass(frozen=True, eq=False)
class PieceTable:
    """One rank's pieces, by the numbers that its recording's catalogue has for them."""

    catalogue: PieceCatalogue
    kind: np.ndarray
    region: np.ndarray

    def __len__(self) -> int:
        return len(self.kind)

    def __getitem__(self, number: int) -> Piece:
        kind, region = self.kind_of(number), self.catalogue.regions[self.region[number]]
        if region_of(kind) == region_of(region):
            return kind
        return dataclasses.replace(kind, runs=region.runs, span=region.span)

    def __iter__(self) -> Iterator[Piece]:
        return map(self.__getitem__, range(len(self)))

    def kind_of(self, number: int) -> Piece:
        """Return a piece that equals this one in all but its region."""
        return self.catalogue.kinds[self.kind[number]]
