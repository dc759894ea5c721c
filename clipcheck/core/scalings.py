"""What a clip did to one piece of a gradient, as far as the diagnosis needs it."""

import math
from collections.abc import Hashable
from typing import NamedTuple

from clipcheck.core.floats import FORMATS


class ScaledPiece(NamedTuple):
    """The summary of a clipped piece whose elements are not at hand. `ClippedShard` answers the same questions."""

    param: str
    ranks: tuple[int, ...]
    dtype: str
    replica: Hashable
    """A key that is equal for the pieces of a parameter which hold the same elements."""
    norm: float
    """Before the clip, in the clip's own type of norm."""
    factor: float
    angle: float
    """By how much it turned, or 0 if rounding explains that."""

    def power(self, p: float) -> float:
        """Return the power of its elements before the clip."""
        return self.norm if math.isinf(p) else self.norm**p

    @property
    def size_after(self) -> float:
        """How large it is after the clip. It is not finite if some element is not."""
        return abs(self.factor) * self.norm

    @property
    def is_untouched(self) -> bool:
        """Whether the clip left it as it was."""
        return self.factor == 1 and not self.angle

    def is_scaled_by(self, factor: float, rtol: float) -> bool:
        """Return whether it was multiplied by this factor, give or take `rtol` and underflow."""
        return not self.angle and self.has_factor(factor, rtol)

    def has_factor(self, factor: float, rtol: float) -> bool:
        """Return whether its norm was multiplied by this factor, whatever became of its direction."""
        underflow = 2.0 ** FORMATS[self.dtype].lowest_exponent * (1 + 1 / self.norm)
        return abs(self.factor - factor) <= rtol * abs(factor) + underflow
