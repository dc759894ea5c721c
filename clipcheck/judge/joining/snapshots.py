"""The summaries that all the ranks took of the weights or the gradients at one moment, and what they add up to."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.recording_format import NORMS, Block
from clipcheck.core.recordings import RankLog
from clipcheck.core.shards import power
from clipcheck.judge.joining import grouping
from clipcheck.judge.joining.model import JobModel
from clipcheck.judge.joining.sketches import Sketches, Source, in_chunks, lengths

SKETCH_ROUNDINGS = 64
"""A sketch is itself computed in fp32, or in fp64 for such tensors, and is off by up to this many roundings."""
SKETCH_RTOL = SKETCH_ROUNDINGS * FORMATS["fp32"].roundoff
ANGLE_ROUNDINGS = 4
"""Rounding alone may turn a sketch by this many roundings of its gradient's dtype."""
_ESTIMATE_SPREAD = 3.0
"""A sketch shows a norm to within this factor, even that of a matrix of rank 1. It is usually within a tenth."""


class Wholes(NamedTuple):
    """For each parameter, what the first replica of each of its parts adds up to."""

    exists: np.ndarray
    norm: np.ndarray
    is_estimate: np.ndarray
    """Whether the norm comes from the sketch, as that of a large Partial tensor does."""
    sketch: np.ndarray
    checksum: np.ndarray
    has_checksum: np.ndarray

    def at(self, numbers: np.ndarray) -> "Wholes":
        """Return those of some parameters."""
        return Wholes(*(column[numbers] for column in self))


@dataclass(eq=False)
class JobSnapshot:
    """One row for each piece of each rank. The rows of a Partial tensor all hold the sum of their team's terms."""

    model: JobModel
    norms: tuple[float, ...]
    sketches: Sketches
    rank: np.ndarray
    piece: np.ndarray
    update: np.ndarray
    """Which of the step's updates on its rank the row came with."""
    slot: np.ndarray
    team: np.ndarray
    checksum: np.ndarray
    has_checksum: np.ndarray
    torch_error: np.ndarray
    powers: np.ndarray
    """By row and type of norm. It is NaN where that type was not recorded."""
    own_powers: np.ndarray
    """The powers of the rank's own Partial term. For any other piece they equal `powers`."""
    doubt: np.ndarray
    """How far the power may be from the true one, as a share of it."""

    def __len__(self) -> int:
        return len(self.rank)

    def columns(self) -> list[np.ndarray]:
        """Return the arrays that have an entry for each row."""
        return [getattr(self, field.name) for field in dataclasses.fields(self)[3:]]

    def only(self, rows: np.ndarray) -> "JobSnapshot":
        """Return the rows that a mask selects."""
        if rows.all():
            return self
        columns = (column[rows] for column in self.columns())
        return JobSnapshot(self.model, self.norms, self.sketches.only(rows), *columns)

    def is_held_in(self, other: "JobSnapshot") -> np.ndarray:
        """Return, for each row, whether its rank has any of its parameter in the other."""
        is_held = np.zeros((len(self.model.ranks), len(self.model.params)), bool)
        is_held[other.rank, other.param] = True
        return is_held[self.rank, self.param]

    def completed_by(self, other: "JobSnapshot") -> "JobSnapshot":
        """Return these rows, and the other's for each parameter that a rank lacks here."""
        other = other.only(~other.is_held_in(self))
        if not len(other):
            return self
        columns = (np.concatenate(pair) for pair in zip(self.columns(), other.columns(), strict=True))
        return JobSnapshot(self.model, self.norms, self.sketches.followed_by(other.sketches), *columns)

    def times(self, factor: float) -> "JobSnapshot":
        """Return the summaries of a multiple of the tensors."""
        powers = self.powers * factor ** np.array([1.0 if math.isinf(p) else p for p in self.norms])
        return dataclasses.replace(
            self,
            sketches=self.sketches.times(factor),
            powers=powers,
            own_powers=powers,
            has_checksum=np.zeros(len(self), bool),
        )

    def averaged(self, params: np.ndarray) -> "JobSnapshot":
        """Return these rows, with the mean of the replicas in place of each parameter that a mask selects."""
        averaged = JobSnapshot(self.model, self.norms, self.sketches, *(column.copy() for column in self.columns()))
        chosen = np.flatnonzero(params[self.param])
        for rows, length in _join(averaged, chosen, self.slot[chosen], is_mean=True):
            _estimate_powers(averaged, rows, length, 1 / len(rows))
        return averaged

    @functools.cached_property
    def param(self) -> np.ndarray:
        """The number of each row's parameter."""
        return self.model.slot_params[self.slot]

    @functools.cached_property
    def norm(self) -> np.ndarray:
        """The L2 norm of each row."""
        return np.sqrt(self.powers[:, 0])

    @functools.cached_property
    def first_replica(self) -> np.ndarray:
        """For each row, the first that holds the same elements."""
        return grouping.first_rows(self.slot, len(self.model.slot_params)).astype(np.int32)[self.slot]

    @functools.cached_property
    def first_rows(self) -> list[tuple[int, int]]:
        """The number of each parameter that has rows, with the first of them."""
        rows = grouping.first_rows(self.param, len(self.model.params))
        return [(number, row) for number, row in enumerate(rows.tolist()) if row < len(self)]

    def distances_from_first(self, rows: np.ndarray) -> np.ndarray:
        """Return how far each of some rows is from its first replica, and 0 for all other rows."""
        distances = np.zeros(len(self))
        for chunk in in_chunks(rows):
            distances[chunk] = lengths(self.sketches[chunk] - self.sketches[self.first_replica[chunk]])
        return distances

    @functools.cached_property
    def is_first(self) -> np.ndarray:
        """Whether each row is the first that holds its elements."""
        return self.first_replica == np.arange(len(self))

    def dtype(self, row: int) -> str:
        """Return the dtype of one row."""
        return self.model.ranks[self.rank[row]].pieces.kind_of(self.piece[row]).dtype

    @functools.cached_property
    def roundoffs(self) -> np.ndarray:
        """That of each parameter's dtype, or 0 if it has no row."""
        roundoffs = np.zeros(len(self.model.params))
        for number, row in self.first_rows:
            roundoffs[number] = FORMATS.get(self.dtype(row), FORMATS["bf16"]).roundoff
        return roundoffs

    def rows_in(self, other: "JobSnapshot") -> np.ndarray:
        """Return, for each row, the other's row of the same elements on the same rank, or -1."""
        if not len(other):
            return np.full(len(self), -1)
        if np.array_equal(self.slot, other.slot) and np.array_equal(self.rank, other.rank):
            return np.arange(len(self))
        keys, other_keys = (each.slot.astype(int) * len(self.model.ranks) + each.rank for each in (self, other))
        order = np.argsort(other_keys)
        nearest = order[np.searchsorted(other_keys, keys, sorter=order).clip(max=len(other) - 1)]
        return np.where(other_keys[nearest] == keys, nearest, -1)

    @functools.cached_property
    def _first_by_param(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first replicas in the order of their parameters, those parameters, and where each starts."""
        rows = np.flatnonzero(self.is_first)
        rows = rows[np.argsort(self.param[rows], kind="stable")].astype(np.int32)
        starts = np.flatnonzero(np.diff(self.param[rows], prepend=-1))
        return rows, self.param[rows[starts]], starts

    def per_param(self, values: np.ndarray, largest: bool = False) -> np.ndarray:
        """Return the sum of some value over each parameter's first replicas, or the largest."""
        totals = np.zeros(len(self.model.params), np.promote_types(values.dtype, np.uint64))
        rows, numbers, starts = self._first_by_param
        totals[numbers] = (np.maximum if largest else np.add).reduceat(values[rows].astype(totals.dtype), starts)
        return totals

    @functools.cached_property
    def exists(self) -> np.ndarray:
        """Whether each parameter has a row."""
        return np.bincount(self.param, minlength=len(self.model.params)) > 0

    def param_powers(self, p: float) -> np.ndarray:
        """Return the power of each parameter."""
        return self.per_param(self.powers[:, self.norms.index(p)], largest=math.isinf(p))

    @functools.cached_property
    def wholes(self) -> Wholes:
        """What the pieces of each parameter add up to."""
        first = np.flatnonzero(self.is_first)
        return Wholes(
            self.exists,
            np.sqrt(self.param_powers(2.0)),
            self.per_param(self.doubt) > 0,
            self.sketches.sums(first, self.param[first], len(self.model.params)),
            self.per_param(self.checksum),
            self.per_param((~self.has_checksum).astype(float)) == 0,
        )


def read_snapshot(
    model: JobModel, blocks: Sequence[Sequence[Block | None]], norms: tuple[float, ...] = NORMS
) -> JobSnapshot:
    """Join the blocks of each rank's updates. `norms` starts with 2."""
    listed: list[tuple[int, int, Block]] = []
    for number, blocks_of_rank in enumerate(blocks):
        listed += [(number, update, block) for update, block in enumerate(blocks_of_rank) if block is not None]
    snapshot, start = _blank(model, norms, listed), 0
    terms: dict[tuple[int, int], np.ndarray] = {}
    for source, (number, update, block) in enumerate(listed):
        rank, span = model.ranks[number], slice(start, start + block.count)
        rows, start = rank.rows(block), span.stop
        pieces = rows["piece"].astype(int)
        for row, offset in block.terms:
            terms[number, pieces[row]] = rank.values(offset, rank.pieces[pieces[row]].size, "<f8")
        snapshot.sketches.source[span], snapshot.sketches.position[span] = source, np.arange(block.count)
        snapshot.rank[span], snapshot.piece[span], snapshot.update[span] = number, pieces, update
        snapshot.slot[span], snapshot.team[span] = model.slots[number][pieces], model.teams[number][pieces]
        for name in ("checksum", "has_checksum", "torch_error"):
            getattr(snapshot, name)[span] = rows[name]
        for index, p in enumerate(norms):
            snapshot.powers[span, index] = rows["powers"][:, block.norms.index(p)] if p in block.norms else math.nan
    snapshot = snapshot.only(snapshot.slot >= 0)
    _add_terms(snapshot, terms)
    return snapshot


def _blank(model: JobModel, norms: tuple[float, ...], listed: Sequence[tuple[int, int, Block]]) -> JobSnapshot:
    """Return a snapshot with room for the rows of some blocks, each of which comes with its rank and update."""
    count = sum(block.count for _, _, block in listed)
    sources = [Source(functools.partial(_stored_sketches, model.ranks[rank], block)) for rank, _, block in listed]
    is_wide = any(block.is_wide for _, _, block in listed)
    sketches = Sketches(sources, np.zeros(count, np.int32), np.zeros(count, np.int32), is_wide)
    kinds = (np.int32, np.int32, np.int32, np.int32, np.int32, np.uint64, bool, np.float32)
    powers = np.zeros((count, len(norms)))
    columns = (*(np.zeros(count, kind) for kind in kinds), powers, powers, np.zeros(count))
    return JobSnapshot(model, norms, sketches, *columns)


def _stored_sketches(rank: RankLog, block: Block, start: int, stop: int) -> np.ndarray:
    return rank.some_rows(block, start, stop)["sketch"]


def _join(snapshot: JobSnapshot, rows: np.ndarray, keys: np.ndarray, is_mean: bool) -> list[tuple[np.ndarray, float]]:
    """Give the rows that share a key the sum of their sketches, or the mean. Return each such group, and its length.

    The bits of a sum depend on order, so it has no checksum.
    """
    _, groups, counts = np.unique(keys, return_inverse=True, return_counts=True)
    joined = snapshot.sketches.sums(rows, groups, len(counts))
    if is_mean:
        joined /= counts[:, None]
    snapshot.sketches = snapshot.sketches.replaced(rows, groups, joined)
    snapshot.has_checksum[rows] = False
    members = np.split(rows[np.argsort(groups, kind="stable")], np.cumsum(counts))[:-1]
    return list(zip(members, lengths(joined).tolist(), strict=True))


def _add_terms(snapshot: JobSnapshot, terms: dict[tuple[int, int], np.ndarray]) -> None:
    """Give each Partial term's row the sum of its team."""
    partial = np.flatnonzero(snapshot.team >= 0)
    if not partial.size:
        return
    snapshot.own_powers = snapshot.powers.copy()
    keys = snapshot.slot[partial].astype(int) * (int(snapshot.team.max()) + 1) + snapshot.team[partial]
    for rows, length in _join(snapshot, partial, keys, is_mean=False):
        kept_terms = [terms.get((snapshot.rank[row], snapshot.piece[row])) for row in rows]
        if all(term is not None for term in kept_terms):
            total = np.array(kept_terms).sum(0)
            snapshot.powers[rows] = [power(total, p) for p in snapshot.norms]
        else:
            _estimate_powers(snapshot, rows, length, 1.0)


def _estimate_powers(snapshot: JobSnapshot, rows: np.ndarray, length: float, weight: float) -> None:
    """The sum of the terms' norms limits every norm of their weighted sum. Its sketch's `length` shows only L2."""
    orders = np.array([1.0 if math.isinf(p) else p for p in snapshot.norms])
    most = weight * (snapshot.own_powers[rows] ** (1 / orders)).sum(0)
    estimate = min(1.0, float(length / most[0])) if most[0] else 1.0
    snapshot.powers[rows] = (most * estimate) ** orders
    snapshot.doubt[rows] = max(1.0, min(_ESTIMATE_SPREAD, 1 / max(estimate, 1e-9)) ** 2 - 1)
