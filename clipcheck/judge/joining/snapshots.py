"""The summaries that all the ranks took of the weights or the gradients at one moment, and what they add up to."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.pieces import SIDE
from clipcheck.core.recording_format import NORMS, Block
from clipcheck.core.shards import power
from clipcheck.judge.joining.model import JobModel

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


def lengths(sketches: np.ndarray) -> np.ndarray:
    """Return the norm that each sketch suggests of its tensor."""
    return np.sqrt(np.einsum("ij,ij->i", sketches, sketches, dtype=float)) / SIDE


@dataclass(eq=False)
class JobSnapshot:
    """One row for each piece of each rank. The rows of a Partial tensor all hold the sum of their team's terms."""

    model: JobModel
    norms: tuple[float, ...]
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
    sketch: np.ndarray

    def __len__(self) -> int:
        return len(self.rank)

    def columns(self) -> list[np.ndarray]:
        """Return the fields that have an entry for each row."""
        return [getattr(self, field.name) for field in dataclasses.fields(self)[2:]]

    def only(self, rows: np.ndarray) -> "JobSnapshot":
        """Return the rows that a mask selects."""
        return self if rows.all() else JobSnapshot(self.model, self.norms, *(column[rows] for column in self.columns()))

    def is_held_in(self, other: "JobSnapshot") -> np.ndarray:
        """Return, for each row, whether its rank has any of its parameter in the other."""
        return np.isin(*(snapshot.param * len(self.model.ranks) + snapshot.rank for snapshot in (self, other)))

    def completed_by(self, other: "JobSnapshot") -> "JobSnapshot":
        """Return these rows, and the other's for each parameter that a rank lacks here."""
        other = other.only(~other.is_held_in(self))
        if not len(other):
            return self
        columns = (np.concatenate(pair) for pair in zip(self.columns(), other.columns(), strict=True))
        return JobSnapshot(self.model, self.norms, *columns)

    def times(self, factor: float) -> "JobSnapshot":
        """Return the summaries of a multiple of the tensors."""
        powers = self.powers * factor ** np.array([1.0 if math.isinf(p) else p for p in self.norms])
        return dataclasses.replace(
            self, sketch=self.sketch * factor, powers=powers, own_powers=powers, has_checksum=np.zeros(len(self), bool)
        )

    def averaged(self, params: np.ndarray) -> "JobSnapshot":
        """Return these rows, with the mean of the replicas in place of each parameter that a mask selects."""
        averaged = JobSnapshot(self.model, self.norms, *(column.copy() for column in self.columns()))
        for slot in np.unique(self.slot[params[self.param]]):
            rows = np.flatnonzero(self.slot == slot)
            averaged.sketch[rows] = self.sketch[rows].mean(0, dtype=float)
            averaged.has_checksum[rows] = False
            _estimate_powers(averaged, rows.tolist(), 1 / len(rows))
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
        _, first, which = np.unique(self.slot, return_index=True, return_inverse=True)
        return first[which]

    @functools.cached_property
    def is_first(self) -> np.ndarray:
        """Whether each row is the first that holds its elements."""
        return self.first_replica == np.arange(len(self))

    def dtype(self, row: int) -> str:
        """Return the dtype of one row."""
        return self.model.ranks[self.rank[row]].pieces[self.piece[row]].dtype

    @functools.cached_property
    def roundoffs(self) -> np.ndarray:
        """That of each parameter's dtype, or 0 if it has no row."""
        roundoffs = np.zeros(len(self.model.params))
        for number, row in zip(*np.unique(self.param, return_index=True), strict=True):
            roundoffs[number] = FORMATS.get(self.dtype(row), FORMATS["bf16"]).roundoff
        return roundoffs

    def rows_in(self, other: "JobSnapshot") -> np.ndarray:
        """Return, for each row, the other's row of the same elements on the same rank, or -1."""
        if not len(other):
            return np.full(len(self), -1)
        keys, other_keys = (snapshot.slot * len(self.model.ranks) + snapshot.rank for snapshot in (self, other))
        order = np.argsort(other_keys)
        nearest = order[np.searchsorted(other_keys, keys, sorter=order).clip(max=len(other) - 1)]
        return np.where(other_keys[nearest] == keys, nearest, -1)

    def per_param(self, values: np.ndarray, largest: bool = False) -> np.ndarray:
        """Return the sum of some value over each parameter's first replicas, or the largest."""
        totals = np.zeros((len(self.model.params), *values.shape[1:]), np.promote_types(values.dtype, np.uint64))
        rows = np.flatnonzero(self.is_first)
        rows = rows[np.argsort(self.param[rows], kind="stable")]
        numbers, starts = np.unique(self.param[rows], return_index=True)
        for number, rows_of_param in zip(numbers, np.split(rows, starts[1:]), strict=False):
            totals[number] = (
                values[rows_of_param].max(0) if largest else values[rows_of_param].sum(0, dtype=totals.dtype)
            )
        return totals

    def param_powers(self, p: float) -> np.ndarray:
        """Return the power of each parameter."""
        return self.per_param(self.powers[:, self.norms.index(p)], largest=math.isinf(p))

    @functools.cached_property
    def wholes(self) -> Wholes:
        """What the pieces of each parameter add up to."""
        return Wholes(
            self.per_param(np.ones(len(self))) > 0,
            np.sqrt(self.param_powers(2.0)),
            self.per_param(self.doubt) > 0,
            self.per_param(self.sketch),
            self.per_param(self.checksum),
            self.per_param((~self.has_checksum).astype(float)) == 0,
        )


def read_snapshot(
    model: JobModel, blocks: Sequence[Sequence[Block | None]], norms: tuple[float, ...] = NORMS
) -> JobSnapshot:
    """Join the blocks of each rank's updates. `norms` starts with 2."""
    columns: list[tuple[np.ndarray, ...]] = []
    terms: dict[tuple[int, int], np.ndarray] = {}
    for number, (rank, blocks_of_rank) in enumerate(zip(model.ranks, blocks, strict=True)):
        for update, block in enumerate(blocks_of_rank):
            if block is None:
                continue
            rows = rank.rows(block)
            for row, offset in block.terms:
                piece = int(rows["piece"][row])
                terms[number, piece] = rank.values(offset, rank.pieces[piece].size, "<f8")
            slots = model.slots[number][rows["piece"]]
            if (slots < 0).any():
                rows, slots = rows[slots >= 0], slots[slots >= 0]
            powers = np.full((len(rows), len(norms)), math.nan)
            for index, p in enumerate(norms):
                if p in block.norms:
                    powers[:, index] = rows["powers"][:, block.norms.index(p)]
            pieces, count = rows["piece"].astype(int), len(rows)
            origin = (np.full(count, number), pieces, np.full(count, update), slots, model.teams[number][pieces])
            summary = (np.array(rows[name]) for name in ("checksum", "has_checksum", "torch_error"))
            columns.append((*origin, *summary, powers, powers, np.zeros(count), np.array(rows["sketch"])))
    snapshot = JobSnapshot(
        model, norms, *(map(np.concatenate, zip(*columns, strict=True)) if columns else _empty(norms))
    )
    _add_terms(snapshot, terms)
    return snapshot


def _empty(norms: Sequence[float]) -> list[np.ndarray]:
    powers = np.zeros((0, len(norms)))
    columns = [np.zeros(0, kind) for kind in (int, int, int, int, int, np.uint64, bool, float)]
    return [*columns, powers, powers, np.zeros(0), np.zeros((0, SIDE * SIDE))]


def _add_terms(snapshot: JobSnapshot, terms: dict[tuple[int, int], np.ndarray]) -> None:
    """Give each Partial term's row the sum of its group. The bits of a sum depend on order, so it has no checksum."""
    teams: dict[tuple[int, int], list[int]] = {}
    for row in np.flatnonzero(snapshot.team >= 0).tolist():
        teams.setdefault((snapshot.slot[row], snapshot.team[row]), []).append(row)
    for rows in teams.values():
        snapshot.sketch[rows] = snapshot.sketch[rows].sum(0, dtype=float)
        snapshot.has_checksum[rows] = False
        kept_terms = [terms.get((snapshot.rank[row], snapshot.piece[row])) for row in rows]
        if all(term is not None for term in kept_terms):
            total = np.array(kept_terms).sum(0)
            snapshot.powers[rows] = [power(total, p) for p in snapshot.norms]
            continue
        _estimate_powers(snapshot, rows, 1.0)


def _estimate_powers(snapshot: JobSnapshot, rows: list[int], weight: float) -> None:
    """The sum of the terms' norms limits every norm of their weighted sum. Only the L2 norm shows in the sketch."""
    orders = np.array([1.0 if math.isinf(p) else p for p in snapshot.norms])
    most = weight * (snapshot.own_powers[rows] ** (1 / orders)).sum(0)
    estimate = min(1.0, float(lengths(snapshot.sketch[rows[:1]])[0] / most[0])) if most[0] else 1.0
    snapshot.powers[rows] = (most * estimate) ** orders
    snapshot.doubt[rows] = max(1.0, min(_ESTIMATE_SPREAD, 1 / max(estimate, 1e-9)) ** 2 - 1)
