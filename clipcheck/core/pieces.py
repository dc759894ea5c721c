"""The piece of a tensor that one rank holds. Recordings store it as it is."""

from dataclasses import dataclass
from typing import Literal

SIDE = 16
"""A sketch is a square of this many numbers a side."""


Runs = tuple[tuple[int, int], ...]
"""Some indices along one dim, as the start and the stop of each consecutive run."""


@dataclass(frozen=True)
class Piece:
    """The elements of one parameter, or of its gradient, that one rank holds."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor, as far as this rank knows."""
    dtype: str
    runs: tuple[Runs, ...]
    """The box in which they lie, along each dim."""
    span: tuple[int, int]
    """Which elements of that box they are, in row-major order."""
    mesh: str
    """Ranks with the same key are known to hold parts or copies of one tensor."""
    axes: tuple[str, ...] = ()
    places: tuple[tuple[Literal["Shard", "_StridedShard", "Replicate", "Partial"], int, int], ...] = ()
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
