"""How far the gradients of two right runs can be apart. docs/bounds.md gives the reasons for each figure."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import ROUNDOFFS
from clipcheck.judge.tensors import MULTIPLE
from clipcheck.recording.judging.model import Model
from clipcheck.recording.judging.snapshots import Wholes, lengths
from clipcheck.recording.records import Passes

TURN_ROUNDINGS = 4
"""Rounding alone may turn a sketch by this many roundings of its gradient's dtype."""
SKETCH_ROUNDINGS = 64
"""A sketch is itself computed in fp32, or in fp64 for such tensors, and is off by up to this many roundings."""
MEASURED_MULTIPLE = 4
"""A right run may be this many times as far from the reference as rounding was seen to take one."""
AMPLIFICATION = 64
"""A gradient is taken to change by at most this many times the share by which the weights do."""
WIDEST = 0.25
FEW_ELEMENTS = 8
"""With no more elements than this, noise may by chance point the right way."""


@dataclass(frozen=True)
class Precision:
    """The coarsest format in which some runs compute."""

    dtype: str
    has_kinks: bool

    @classmethod
    def of(cls, passes: Sequence[Passes]) -> "Precision":
        """Return the precision of all these passes."""
        dtypes = sorted({dtype for each in passes for dtype in each.dtypes if dtype in ROUNDOFFS})
        return cls(max(dtypes, key=ROUNDOFFS.__getitem__, default="fp32"), any(each.has_kinks for each in passes))

    @property
    def roundoff(self) -> float:
        """The largest relative error of one rounding."""
        return ROUNDOFFS[self.dtype]

    @property
    def length(self) -> float:
        """Two right gradients have the same norm, to half of the format's digits."""
        return math.sqrt(self.roundoff)

    @property
    def distance(self) -> float:
        """They are as close as that too, unless one rounding can switch a unit on or off."""
        return min(MULTIPLE * self.length, WIDEST) if self.has_kinks else self.length


class Differences(NamedTuple):
    """How each of some tensors differs from its counterpart."""

    is_bitwise: np.ndarray
    factor: np.ndarray
    """The ratio of their norms. It is negative if they point in opposite directions."""
    turn: np.ndarray
    """About the angle between them."""
    distance: np.ndarray
    """The norm of their difference."""
    norm: np.ndarray
    """That of the counterpart."""

    @property
    def error(self) -> np.ndarray:
        """The distance as a share of the counterpart's norm."""
        return np.where(self.distance == 0, 0.0, self.distance / self.norm)


def differences(own: Wholes, other: Wholes, is_placed: np.ndarray) -> Differences:
    """Norms are exact, so only the angle rests on the sketches. Where positions are unknown, the angle is too."""
    is_bitwise = is_placed & own.has_checksum & other.has_checksum & (own.checksum == other.checksum)
    is_estimate = is_placed & (own.is_estimate | other.is_estimate)
    own_norm = np.where(is_estimate, lengths(own.sketch) / lengths(other.sketch) * other.norm, own.norm)
    own_norm = np.where(other.norm > 0, own_norm, own.norm)
    sign = np.where(is_placed & (np.einsum("ij,ij->i", own.sketch, other.sketch) < 0), -1.0, 1.0)
    both = is_placed & (own_norm > 0) & (other.norm > 0)
    turn = np.where(both, lengths(own.sketch * (sign / own_norm)[:, None] - other.sketch / other.norm[:, None]), 0.0)
    distance = np.hypot(sign * own_norm - other.norm, np.sqrt(own_norm * other.norm) * turn)
    distance = np.where(is_bitwise, 0.0, np.where(np.isfinite(distance), distance, math.inf))
    factor = np.where(is_bitwise | (own_norm == other.norm), 1.0, own_norm / other.norm) * sign
    return Differences(is_bitwise, factor, np.where(is_bitwise, 0.0, turn), distance, other.norm)


def noise_floors(model: Model, norms: np.ndarray, roundoff: float) -> np.ndarray:
    """Return how large each parameter's gradient can be if it is zero but for rounding, as that of a key's bias is.

    The terms that cancel in it are about as large as the elements of other gradients, above all those of its module.
    """
    typical = np.nan_to_num(norms / np.sqrt(np.maximum(model.sizes, 1)), nan=0.0, posinf=0.0)
    median = float(np.median(typical[typical > 0])) if typical.any() else 0.0
    modules = [param.name.rpartition(".")[0] for param in model.params]
    largest: dict[str, float] = {}
    for module, size in zip(modules, typical.tolist(), strict=True):
        largest[module] = max(largest.get(module, median), size)
    scales = [
        median if sum(length > 1 for length in param.shape) > 1 else MULTIPLE * largest[module]
        for param, module in zip(model.params, modules, strict=True)
    ]
    return roundoff * np.array(scales) * np.sqrt(model.sizes)


class Graded(NamedTuple):
    """Some differences, set against their bounds."""

    differences: Differences
    bound: np.ndarray
    """On the error."""
    is_wrong: np.ndarray
    is_noise: np.ndarray
    """Whether the counterpart is too small to tell from rounding."""


def grade(
    found: Differences, distance: np.ndarray, length: np.ndarray, floors: np.ndarray, sizes: np.ndarray
) -> Graded:
    """A tensor is wrong if it is too far away, or if it points the right way and has the wrong length.

    Rounding turns a gradient more than it stretches it. So the second rule holds even below the noise floor.
    """
    allowed = np.maximum(distance * found.norm, floors)
    is_stretched = np.abs(found.factor - 1) > np.maximum(length, 2 * found.turn)
    is_stretched &= (found.turn < WIDEST) & (sizes > FEW_ELEMENTS) & ((found.turn > 0) | (found.distance > floors))
    bound = np.where(found.norm > 0, allowed / found.norm, distance)
    bound = np.where(is_stretched & (found.error <= bound), np.maximum(length, 2 * found.turn), bound)
    return Graded(found, bound, (found.distance > allowed) | is_stretched, found.norm <= floors)
