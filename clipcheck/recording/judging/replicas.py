"""The check that the copies of a recorded tensor are equal, and the axes along which they are not."""

from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BOUNDED, OUTSIDE, Check
from clipcheck.recording.judging.bounds import SKETCH_ROUNDINGS, TURN_ROUNDINGS
from clipcheck.recording.judging.snapshots import Snapshot, lengths


class Replicas(NamedTuple):
    """How each row of a snapshot differs from its first copy."""

    snapshot: Snapshot
    is_inexact: np.ndarray
    is_apart: np.ndarray
    """Whether it differs by more than rounding. On a GPU, two ranks may round the same sum differently."""
    errors: np.ndarray
    allowed: np.ndarray
    """The distance that rounding explains."""

    @property
    def params(self) -> np.ndarray:
        """The numbers of the parameters whose copies are apart."""
        return np.unique(self.snapshot.param[self.is_apart])

    def turned(self, roundoff: float) -> np.ndarray:
        """Return the numbers of those whose copies are not even multiples of one another."""
        snapshot, rows = self.snapshot, np.flatnonzero(self.is_apart)
        one, other = (snapshot.sketch[each] / snapshot.norm[each, None] for each in (rows, snapshot.first_copy[rows]))
        sketched = SKETCH_ROUNDINGS * FORMATS["fp32"].roundoff
        return np.unique(snapshot.param[rows[~(lengths(one - other) <= TURN_ROUNDINGS * roundoff + sketched)]])

    def check(self, what: str, wrong: np.ndarray | None = None) -> Check:
        """Return the check on them. `what` has a place for the parameter's name."""
        wrong = self.is_apart if wrong is None else wrong
        if not wrong.any():
            return Check(BOUNDED, float(self.errors.max())) if self.is_inexact.any() else Check()
        snapshot, row = self.snapshot, int(np.argmax(np.where(wrong, self.errors, -1)))
        one, other = (name_ranks([snapshot.rank[each]]) for each in (snapshot.first_copy[row], row))
        name = snapshot.model.params[snapshot.param[row]].name
        message = f"{what.format(name)} differs between {one} and {other}; copies should be equal"
        ranks = np.unique([snapshot.rank[wrong], snapshot.rank[snapshot.first_copy[wrong]]])
        return Check(OUTSIDE, float(self.errors[row]), message=message, ranks=tuple(ranks.tolist()))

    def axes(self, number: int) -> list[str]:
        """Return the axes along which a parameter's copies are apart."""
        snapshot, model = self.snapshot, self.snapshot.model
        arranged = model.axes.arranged(model.params[number].piece.axes)
        own = np.flatnonzero(snapshot.param == number)
        by_rank = np.full(len(model.ranks), -1)
        by_rank[snapshot.rank[own]] = own
        rows, found = by_rank[arranged.ranks], []
        for dim, axis in enumerate(arranged.axes):
            firsts = np.broadcast_to(rows.max(dim, keepdims=True), rows.shape)
            one, other = rows[rows >= 0], firsts[rows >= 0]
            is_apart = lengths(snapshot.sketch[one] - snapshot.sketch[other]) > self.allowed[one] / 2
            if (is_apart & (snapshot.slot[one] == snapshot.slot[other])).any():
                found.append(axis)
        return found


def compare_copies(snapshot: Snapshot, share: float, floors: np.ndarray) -> Replicas:
    """Set each row against its first copy. They may differ by a `share` of their norm, or by the parameter's floor."""
    first = snapshot.first_copy
    has_checksums = snapshot.has_checksum & snapshot.has_checksum[first]
    rows = np.flatnonzero(~snapshot.is_first & ~(has_checksums & (snapshot.checksum == snapshot.checksum[first])))
    distances = np.zeros(len(snapshot))
    distances[rows] = lengths(snapshot.sketch[rows] - snapshot.sketch[first[rows]])
    distances[~np.isfinite(distances)] = 0.0  # a NaN is the matter of another check
    is_inexact = distances > 0
    is_inexact[rows] |= has_checksums[rows] & np.isfinite(snapshot.norm[rows])
    sizes = np.maximum(snapshot.norm, snapshot.norm[first])
    allowed = np.maximum(share * sizes, floors[snapshot.param])
    return Replicas(snapshot, is_inexact, distances > allowed, np.nan_to_num(distances / sizes), allowed)
