"""How a tensor differs from the reference's, in figures that elements, inner products and sketches can all give."""

import functools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.judge.joining.sketches import lengths
from clipcheck.judge.joining.snapshots import Wholes


def length(values: np.ndarray) -> float:
    """Return the 2-norm."""
    return float(np.sqrt(np.square(values).sum()))


class Miss(NamedTuple):
    """The difference between some elements and the reference's, split along the reference's and across them."""

    reference_norm: float
    along: float
    across: float

    @classmethod
    def of_elements(cls, values: np.ndarray, reference: np.ndarray) -> "Miss":
        """Return the miss of elements that are at hand."""
        norm = length(reference)
        with np.errstate(invalid="ignore", over="ignore"):
            miss = values - reference
            if not norm:
                return cls(0.0, 0.0, length(miss))
            along = float(np.vdot(miss, reference)) / norm
            return cls(norm, along, length(miss - reference * (along / norm)))

    @classmethod
    def of_inner_products(cls, reference_squared: float, miss_times_reference: float, miss_squared: float) -> "Miss":
        """Return the miss of elements that stay on their own rank."""
        norm = math.sqrt(reference_squared)
        along = miss_times_reference / norm if norm else 0.0
        return cls(norm, along, math.sqrt(max(miss_squared - along * along, 0.0)))

    @classmethod
    def joined(cls, misses: Sequence["Miss"]) -> "Miss":
        """Return the miss of a whole. Where its pieces are off by different factors, that counts as across."""
        norm = math.hypot(*(miss.reference_norm for miss in misses))
        if not norm:
            return cls(0.0, 0.0, math.hypot(*(miss.across for miss in misses)))
        along = sum(miss.along * miss.reference_norm for miss in misses) / norm
        unevenness = [miss.along - along * miss.reference_norm / norm for miss in misses]
        return cls(norm, along, math.hypot(*unevenness, *(miss.across for miss in misses)))

    @property
    def distance(self) -> float:
        """The norm of the difference. It is infinite where that is NaN."""
        distance = math.hypot(self.along, self.across)
        return math.inf if math.isnan(distance) else distance

    @property
    def factor(self) -> float:
        """The multiple of the reference's elements that comes closest."""
        return 1 + self.along / self.reference_norm if self.reference_norm else math.nan


class PieceDifference(NamedTuple):
    """How one piece of a tensor differs from the reference's."""

    param: str
    ranks: tuple[int, ...]
    replica: Hashable
    """A key that is equal for the pieces of a parameter which should hold the same elements."""
    miss: Miss
    is_bitwise: bool
    is_zero: bool

    @classmethod
    def of_zeros(cls, param: str, reference_norm: float) -> "PieceDifference":
        """Return the difference of a tensor that no rank has."""
        return cls(param, (), (), Miss(reference_norm, -reference_norm, 0.0), not reference_norm, True)


def by_param(pieces: Iterable[PieceDifference]) -> dict[str, list[PieceDifference]]:
    """Return the pieces of each parameter."""
    groups: dict[str, list[PieceDifference]] = {}
    for piece in pieces:
        groups.setdefault(piece.param, []).append(piece)
    return groups


def worst_replicas(pieces: Iterable[PieceDifference]) -> list[PieceDifference]:
    """Return, of each set of replicas, the one that is furthest from the reference."""
    ordered = sorted(pieces, key=lambda piece: (piece.miss.distance, not piece.is_bitwise))
    return list({(piece.param, piece.replica): piece for piece in ordered}.values())


@dataclass(frozen=True, eq=False)
class Differences:
    """How each of some whole tensors differs from the reference's."""

    is_bitwise: np.ndarray
    norm_ratio: np.ndarray
    """Its norm over the reference's. It is negative if they point in opposite directions."""
    angle: np.ndarray
    """The distance between the two directions, which is about their angle. It is 0 where either is not known."""
    distance: np.ndarray
    reference_norm: np.ndarray

    @classmethod
    def of_pieces(cls, names: Sequence[str], pieces: Iterable[PieceDifference]) -> "Differences":
        """Join the pieces of each named tensor."""
        groups, rows = by_param(pieces), []
        for name in names:
            group = groups.get(name, [])
            miss = Miss.joined([piece.miss for piece in group])
            along = miss.reference_norm + miss.along
            norm = 0.0 if all(piece.is_zero for piece in group) else math.hypot(along, miss.across)
            ratio, angle = math.inf if norm else 1.0, 0.0
            if miss.reference_norm:
                ratio = math.copysign(norm / miss.reference_norm, along) if norm else 0.0
                angle = math.hypot(abs(along) / norm - 1, miss.across / norm) if norm else 0.0
            rows.append((all(piece.is_bitwise for piece in group), ratio, angle, miss.distance, miss.reference_norm))
        is_bitwise, *columns = np.array(rows, float).reshape(-1, 5).T
        return cls(is_bitwise.astype(bool), *columns)

    @classmethod
    def of_summaries(cls, job: Wholes, reference: Wholes, is_placed: np.ndarray) -> "Differences":
        """Compare recorded tensors. Only the angle rests on the sketches, and so on the positions of the elements."""
        is_bitwise = is_placed & job.has_checksum & reference.has_checksum & (job.checksum == reference.checksum)
        is_estimate = is_placed & (job.is_estimate | reference.is_estimate) & (reference.norm > 0)
        norm = np.where(is_estimate, lengths(job.sketch) / lengths(reference.sketch) * reference.norm, job.norm)
        sign = np.where(is_placed & (np.einsum("ij,ij->i", job.sketch, reference.sketch) < 0), -1.0, 1.0)
        chords = job.sketch * (sign / norm)[:, None] - reference.sketch / reference.norm[:, None]
        angle = np.where(is_placed & (norm > 0) & (reference.norm > 0) & ~is_bitwise, lengths(chords), 0.0)
        distance = np.hypot(sign * norm - reference.norm, np.sqrt(norm * reference.norm) * angle)
        distance = np.where(is_bitwise, 0.0, np.where(np.isfinite(distance), distance, math.inf))
        ratio = np.where(is_bitwise | (norm == reference.norm), 1.0, norm / reference.norm) * sign
        return cls(is_bitwise, ratio, angle, distance, reference.norm)

    @functools.cached_property
    def error(self) -> np.ndarray:
        """The distance as a share of the reference's norm."""
        with np.errstate(all="ignore"):
            return np.where(self.distance == 0, 0.0, self.distance / self.reference_norm)

    @functools.cached_property
    def factor(self) -> np.ndarray:
        """The multiple of the reference's tensor that comes closest."""
        return self.norm_ratio * (1 - self.angle**2 / 2)

    @functools.cached_property
    def residual(self) -> np.ndarray:
        """The norm of what that multiple leaves, as a share of the reference's."""
        return np.abs(self.norm_ratio) * self.angle * np.sqrt(np.maximum(1 - self.angle**2 / 4, 0.0))
