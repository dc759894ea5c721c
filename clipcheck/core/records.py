"""What the judge is given, and what it returns."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from clipcheck.core.bounds import Bounds

ALLOWED_RAISE = "raised on the non-finite norm:"


class Reading(NamedTuple):
    """What one rank saw of one call, apart from the gradients' values."""

    norm: float | None = None
    """The returned value, fully reduced. None if it was not a single number."""
    logged: float | None = None
    returned: str = ""
    """What came back instead of a number."""
    raised: str = ""
    """An exception that the case allows."""
    flaws: tuple[tuple[str, str], ...] = ()
    """Parameters whose gradient vanished, appeared, or changed shape or dtype, and how."""
    touched: tuple[str, ...] = ()
    """Weights and other memory that the call changed."""
    collectives: int = 0


class Whole(NamedTuple):
    """What is known of the rest, where a piece holds only a few telling elements of a large tensor."""

    positions: Sequence[int]
    power: float
    """The sum of |g|^p before the call, or the maximum for inf."""
    checksum: int
    """Of every element after the call."""


class Piece(NamedTuple):
    """The part of one gradient that one rank holds. The parts of a Partial gradient are already added."""

    param: str
    ranks: tuple[int, ...]
    dtype: str
    copy: Hashable
    """Pieces with the same key are replicas."""
    before: np.ndarray
    after: np.ndarray
    magnitude: np.ndarray | None = None
    """For a Partial gradient, the sum of its parts' sizes: roundings scale with that, not with the sum."""
    parts: int = 1
    whole: Whole | None = None

    def position(self, index: int) -> int:
        return self.whole.positions[index] if self.whole else int(index)


@dataclass(frozen=True)
class Expected:
    """What one device gives for one call."""

    norm: float
    coefficient: float
    max_norm: float | None
    eps: float
    dtype: str
    """The coarsest dtype, in which "bitwise" and "ulp" are meant for the norm."""
    bounds: Bounds
    must_raise: bool = False

    @property
    def leaves_alone(self) -> bool:
        """True where no rounding could bring the coefficient below 1."""
        if self.max_norm is None:
            return True
        return self.max_norm >= (self.norm + self.eps) * (1 + 2 * self.bounds.coefficient) and self.max_norm > 0


@dataclass(frozen=True)
class Call:
    """One call of the implementation on all ranks."""

    expected: Expected
    readings: Sequence[Reading]
    pieces: Sequence[Piece]


BITWISE, BOUNDED, OUTSIDE = GRADES = ("bitwise", "within bound", "outside")


@dataclass(frozen=True)
class Check:
    grade: str = BITWISE
    error: float | None = None
    """Relative, at the worst place. None for a check that is not numeric."""
    bound: float | None = None
    ulps: float | None = None
    message: str = ""
    ranks: tuple[int, ...] = ()
    """The ranks at fault."""

    @property
    def severity(self) -> tuple[int, float]:
        """Within a grade, by the share of its bound that the error takes."""
        return GRADES.index(self.grade), (self.error or 0.0) / (self.bound or 1.0)


@dataclass(frozen=True)
class Verdict:
    checks: Mapping[str, Check]
    coefficients: Mapping[int, float] = field(default_factory=dict)
    """The factor that each rank applied, where it is furthest from the right one."""
    params: Mapping[str, float] = field(default_factory=dict)
    """Each parameter's worst relative error."""
    wrong: Mapping[str, Mapping[int, float]] = field(default_factory=dict)
    """For each parameter that is outside its bound: the factor applied on each rank at fault."""

    def failed(self, bitwise: bool = False) -> list[str]:
        bad = (BOUNDED, OUTSIDE) if bitwise else (OUTSIDE,)
        return [name for name in CHECKS if name in self.checks and self.checks[name].grade in bad]


CHECKS = (
    "norm",
    "logged",
    "ranks_agree",
    "coefficient",
    "grads",
    "replicas_agree",
    "untouched",
    "nonfinite",
    "repeatable",
    "synced",
    "trajectory",
    "parity",
)
TROUBLES = ("error", "hang", "crash")
