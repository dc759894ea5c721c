"""The piece of a tensor that one rank holds, and its summary. Recordings store both as they are."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.geometry import Box, PlaceKind, flat_positions

SIDE = 16
"""A sketch is a square of this many numbers a side."""
_CHUNK = 1 << 20


@dataclass(frozen=True, slots=True)
class Piece:
    """The elements of one parameter, or of its gradient, that one rank holds."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, as far as this rank knows."""
    dtype: str
    runs: Box
    """The box in which they lie, along each dim."""
    span: tuple[int, int]
    """Which elements of that box they are, in row-major order."""
    mesh: str
    """Ranks with the same key are known to hold parts or copies of one tensor."""
    axes: tuple[str, ...] = ()
    places: tuple[tuple[PlaceKind, int, int], ...] = ()
    is_dtensor: bool = False
    team: int | None = None
    """For a term of a Partial tensor, the lowest of the ranks whose terms add up."""
    aliases: tuple[str, ...] = ()
    """The other names of a tied weight."""
    order: tuple[int, int] = (0, 0)
    """Which of this rank's models it is in, and its place among that model's parameters."""

    @property
    def size(self) -> int:
        """The number of elements."""
        return self.span[1] - self.span[0]

    def selector(self, start: int, stop: int) -> slice | np.ndarray:
        """Return the index that selects some of the elements from the flattened whole."""
        positions = flat_positions(self.shape, self.runs, self.span[0] + start, self.span[0] + stop)
        return slice(positions.start, positions.stop) if isinstance(positions, range) else positions

    def fill(self, whole: np.ndarray, values: np.ndarray) -> None:
        """Write the elements' values into their places in the whole tensor."""
        flat, values = whole.reshape(-1), values.reshape(-1)
        for start in range(0, self.size, _CHUNK):
            stop = min(start + _CHUNK, self.size)
            flat[self.selector(start, stop)] = values[start:stop]


class Summary(NamedTuple):
    """A few numbers that stand for the values of one piece. They add up over the pieces of a tensor."""

    piece: Piece
    powers: dict[float, float]
    """By type of norm."""
    sketch: np.ndarray
    checksum: int | None
    torch_error: float = 0.0
    """How far torch's own norm of the tensor is from the true one."""
    is_constant: bool = False
    values: np.ndarray | None = None


def join_pieces(pieces: Sequence[tuple[Piece, np.ndarray]]) -> np.ndarray:
    """Return the whole tensor, from pieces and their values. Where two overlap, the later counts."""
    whole = np.zeros(pieces[0][0].shape, np.result_type(*(values for _, values in pieces)))
    for piece, values in pieces:
        piece.fill(whole, values)
    return whole
