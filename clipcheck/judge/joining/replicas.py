"""How the replicas of recorded tensors differ from one another."""

from typing import NamedTuple

import numpy as np

from clipcheck.core.pieces import SIDE
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BOUNDED, OUTSIDE, Check
from clipcheck.judge.joining.sketches import in_chunks, lengths
from clipcheck.judge.joining.snapshots import ANGLE_ROUNDINGS, SKETCH_RTOL, JobSnapshot
from clipcheck.judge.replicas import unequal_axes


class Replicas(NamedTuple):
    """How each row of a snapshot differs from its first replica."""

    snapshot: JobSnapshot
    is_inexact: np.ndarray
    is_apart: np.ndarray
    """Whether it differs by more than rounding. On a GPU, two ranks may round the same sum differently."""
    errors: np.ndarray
    allowed: np.ndarray
    """The distance that rounding explains."""

    @property
    def params(self) -> np.ndarray:
        """The numbers of the parameters whose replicas are apart."""
        return np.unique(self.snapshot.param[self.is_apart])

    @property
    def worst_errors(self) -> np.ndarray:
        """The largest error among each parameter's replicas."""
        worst = np.zeros(len(self.snapshot.model.params))
        np.maximum.at(worst, self.snapshot.param, self.errors)
        return worst

    def turned(self, roundoff: float) -> np.ndarray:
        """Return the numbers of those whose replicas are not even multiples of one another."""
        snapshot, is_turned = self.snapshot, np.zeros(len(self.snapshot), bool)
        for rows in in_chunks(np.flatnonzero(self.is_apart)):
            firsts = snapshot.first_replica[rows]
            one, other = (snapshot.sketches[chosen] / snapshot.norm[chosen, None] for chosen in (rows, firsts))
            is_turned[rows] = ~(lengths(one - other) <= ANGLE_ROUNDINGS * roundoff + SKETCH_RTOL)
        return np.unique(snapshot.param[is_turned])

    def check(self, what: str, wrong: np.ndarray | None = None) -> Check:
        """Return the check on them. `what` has a place for the parameter's name."""
        wrong = self.is_apart if wrong is None else wrong
        if not wrong.any():
            return Check(BOUNDED, float(self.errors.max())) if self.is_inexact.any() else Check()
        snapshot, row = self.snapshot, int(np.argmax(np.where(wrong, self.errors, -1)))
        one, other = (name_ranks([snapshot.rank[replica]]) for replica in (snapshot.first_replica[row], row))
        name = snapshot.model.params[snapshot.param[row]].name
        message = f"{what.format(name)} differs between {one} and {other}; copies should be equal"
        ranks = np.unique([snapshot.rank[wrong], snapshot.rank[snapshot.first_replica[wrong]]])
        return Check(OUTSIDE, float(self.errors[row]), message=message, ranks=tuple(ranks.tolist()))

    def axes(self, number: int) -> list[str]:
        """Return the axes along which a parameter's replicas are apart."""
        snapshot, model = self.snapshot, self.snapshot.model
        arranged = model.axes.arranged(model.params[number].piece.axes)
        rows = np.flatnonzero(snapshot.param == number)
        # Replicas that are apart may differ by less along each of two axes.
        values, allowed = snapshot.sketches[rows] / SIDE, self.allowed[rows] / 2
        return unequal_axes(arranged.axes, arranged.ranks, snapshot.rank[rows], snapshot.slot[rows], values, allowed)


def compare_replicas(snapshot: JobSnapshot, rtol: float, atol: np.ndarray | None = None) -> Replicas:
    """Set each row against its first replica. `atol` has a distance that is always allowed for each parameter."""
    first = snapshot.first_replica
    has_checksums = snapshot.has_checksum & snapshot.has_checksum[first]
    rows = np.flatnonzero(~snapshot.is_first & ~(has_checksums & (snapshot.checksum == snapshot.checksum[first])))
    distances = snapshot.distances_from_first(rows)
    distances[~np.isfinite(distances)] = 0.0  # a NaN is the matter of another check
    is_inexact = distances > 0
    is_inexact[rows] |= has_checksums[rows] & np.isfinite(snapshot.norm[rows])
    sizes = np.maximum(snapshot.norm, snapshot.norm[first])
    allowed = rtol * sizes if atol is None else np.maximum(rtol * sizes, atol[snapshot.param])
    return Replicas(snapshot, is_inexact, distances > allowed, np.nan_to_num(distances / sizes), allowed)
