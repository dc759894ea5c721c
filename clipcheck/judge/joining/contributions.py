"""Joins what the backward passes of one step gave each parameter, on all ranks.

A cell is one microbatch on one rank. A small job keeps a sketch for each cell of each parameter. A large one keeps
their sums by microbatch and by rank, which is all that a fit of its weights could tell apart anyway.
"""

import functools
import math

import numpy as np

from clipcheck.core.floats import FORMATS
from clipcheck.core.pieces import SIDE
from clipcheck.core.recording_format import BackwardPass, Contributor
from clipcheck.core.recordings import RankLog
from clipcheck.judge.joining.model import JobModel

_MOST_CELLS = 256
_MOST_MICROBATCHES = 64
"""Past this many, those in the middle of a step are taken together."""


def accumulating(rank: RankLog, step: int) -> list[list[BackwardPass]]:
    """Return the lines of each of a rank's passes that accumulate."""
    lines: dict[int, list[BackwardPass]] = {}
    for line in rank.backward_passes.get(step, ()):
        if not line.is_asked:
            lines.setdefault(line.index, []).append(line)
    return list(lines.values())


def is_finite(rank: RankLog, lines: list[BackwardPass]) -> bool:
    """Return whether all that a pass gave is finite."""
    return all(np.isfinite(rank.contributions(line)["power"]).all() for line in lines)


class Contributions:
    """Arrays have an entry for each parameter, unless they say otherwise."""

    def __init__(self, model: JobModel, step: int) -> None:
        self.model, self._step = model, step
        self.passes = [accumulating(rank, step) for rank in model.ranks]
        """By rank and microbatch."""
        self.microbatches = max(map(len, self.passes))
        params, ranks, width = len(model.params), len(model.ranks), SIDE * SIDE
        self.shape = (min(self.microbatches, _MOST_MICROBATCHES), ranks)
        self.has_cells = math.prod(self.shape) <= _MOST_CELLS
        self.sketches = np.zeros(
            (params, math.prod(self.shape) if self.has_cells else sum(self.shape), width), np.float32
        )
        self.kept = np.zeros((params, self.shape[0], width), np.float32)
        """By microbatch, what the ranks gave to the shards that they keep themselves."""
        self.asked = np.zeros((params, width))
        """What `torch.autograd.grad` returned."""
        self.power = np.zeros(params)
        self.terms = np.zeros(params, int)
        """How many contributions were added up."""
        self.elements = np.zeros((params, ranks))
        """How many of its elements each rank contributes to."""
        self.is_given = np.zeros(self.shape, bool)
        """By cell."""
        self.overflows = np.zeros(self.shape[0], bool)
        """By microbatch."""
        self.is_rescaled = np.zeros(params, bool)
        self.roundoff = np.full(params, FORMATS["fp32"].roundoff)
        for rank in range(ranks):
            self._add_rank(rank)

    @property
    def were_recorded(self) -> bool:
        """False for a recording of a release that had none, for gradients that are set by hand, and for a replay."""
        ranks = self.model.ranks
        is_replayed = any(update.passes.replays for rank in ranks for update in rank.updates.get(self._step, ()))
        return not is_replayed and any(self._step in rank.backward_passes for rank in ranks)

    @functools.cached_property
    def nonfinite_passes(self) -> list[tuple[int, list[BackwardPass]]]:
        """Each pass that gave a parameter NaN or infinity, with its rank."""
        nonfinite = []
        for rank, passes in enumerate(self.passes):
            nonfinite += [(rank, lines) for lines in passes if not is_finite(self.model.ranks[rank], lines)]
        return nonfinite

    def row_of(self, microbatch: int) -> int:
        """Return the row of the cells in which a microbatch lies."""
        half, merged = _MOST_MICROBATCHES // 2, self.microbatches - self.shape[0]
        return microbatch if microbatch < half else max(half, microbatch - merged)

    def microbatches_in(self, rows: np.ndarray) -> tuple[int, ...]:
        """Return the microbatches in the rows that a mask selects."""
        return tuple(microbatch for microbatch in range(self.microbatches) if rows[self.row_of(microbatch)])

    def _param_of(self, rank: int, contributor: Contributor) -> int:
        """A contribution whose elements cannot be laid over the parameter's is left out."""
        number = self.model.param_named(rank, contributor.name, contributor.mesh)
        if number is None or all(
            part.first.piece.shape != contributor.shape for part in self.model.params[number].parts
        ):
            return -1
        if not contributor.is_kept:
            self.elements[number, rank] = max(self.elements[number, rank], contributor.size)
            self.is_rescaled[number] |= contributor.is_rescaled
            if contributor.dtype in FORMATS:
                self.roundoff[number] = max(self.roundoff[number], FORMATS[contributor.dtype].roundoff)
        return number

    def _add_rank(self, rank: int) -> None:
        log = self.model.ranks[rank]
        contributors = log.contributors.get(self._step, {})
        known = np.array(sorted(contributors), int)
        if not known.size:
            return
        params = np.array([self._param_of(rank, contributors[number]) for number in known.tolist()])
        is_kept = np.array([contributors[number].is_kept for number in known.tolist()])
        rows_by_index = {lines[0].index: self.row_of(microbatch) for microbatch, lines in enumerate(self.passes[rank])}
        for line in log.backward_passes.get(self._step, ()):
            rows = log.contributions(line)
            at = np.searchsorted(known, rows["contributor"]).clip(max=len(known) - 1)
            is_used = (known[at] == rows["contributor"]) & (params[at] >= 0) & (rows["power"] != 0)
            are_finite = np.isfinite(rows["sketch"]).all(1) & np.isfinite(rows["power"])
            whole, kept = (is_used & are_finite & mask for mask in (~is_kept[at], is_kept[at]))
            numbers, sketches = params[at[whole]], rows["sketch"][whole]
            _add_rows(self.power, numbers, rows["power"][whole])
            self.terms[numbers] += 1
            if line.is_asked:
                _add_rows(self.asked, numbers, sketches)
                continue
            row = rows_by_index[line.index]
            self.overflows[row] |= (is_used & ~are_finite).any()
            self.is_given[row, rank] |= whole.any()
            _add_rows(self.kept[:, row], params[at[kept]], rows["sketch"][kept])
            for feature in [row * self.shape[1] + rank] if self.has_cells else [row, self.shape[0] + rank]:
                _add_rows(self.sketches[:, feature], numbers, sketches)

    @functools.cached_property
    def even(self) -> np.ndarray:
        """The weights on `sketches` by which every cell counts once."""
        weights = np.ones(self.sketches.shape[1])
        if not self.has_cells:
            weights[self.shape[0] :] = 0
        return weights

    @functools.cached_property
    def to_cells(self) -> np.ndarray:
        """The matrix that takes weights on `sketches` to those of the cells, flattened."""
        rows, ranks = self.shape
        if self.has_cells:
            return np.eye(rows * ranks)
        return np.hstack([np.repeat(np.eye(rows), ranks, axis=0), np.tile(np.eye(ranks), (rows, 1))])

    @functools.cached_property
    def totals(self) -> np.ndarray:
        """The sketch of the sum of each parameter's contributions."""
        return self.sketches[:, self.even > 0].sum(1, dtype=float)

    def by_rank(self, number: int) -> np.ndarray:
        """Return a view of a parameter's sketches, by microbatch where they are kept so, and by rank."""
        sketches = self.sketches[number]
        return sketches.reshape(*self.shape, -1) if self.has_cells else sketches[None, self.shape[0] :]

    def merge_repeats(self, number: int, rtol: float) -> tuple[int, int]:
        """Give ranks that computed the same contributions, but for rounding, their mean. No fit can tell them apart.

        Returns how many ranks at least compute each, and how many of those also have the same loss. Tensor parallelism
        has both for a replicated parameter. Ranks with other samples have the first only by chance.
        """
        sketches = self.by_rank(number)
        ranks = np.flatnonzero(self.elements[number])
        sums = sketches[:, ranks].sum(0, dtype=float)
        products = sums @ sums.T
        squares = products.diagonal()
        is_same = squares[:, None] + squares - 2 * products <= rtol**2 * squares
        if len(ranks) < 2 or not squares.all() or is_same.sum(1).min() < 2:
            return 1, 1
        firsts = is_same.argmax(1)
        for first in np.unique(firsts):
            alike = ranks[firsts == first]
            sketches[:, alike] = sketches[:, alike].mean(1, keepdims=True)
        losses = self._loss_keys[ranks]
        return int(is_same.sum(1).min()), int((is_same & (losses[:, None] == losses)).sum(1).min())

    @functools.cached_property
    def _loss_keys(self) -> np.ndarray:
        return np.array([hash(tuple(lines[0].loss_value for lines in passes)) for passes in self.passes])

    @functools.cached_property
    def data_ranks(self) -> int:
        """How many ranks, or groups of ranks, have a loss of their own."""
        has_loss = [any(lines[0].loss_value is not None for lines in passes) for passes in self.passes]
        return max(len(set(self._loss_keys[has_loss].tolist())), 1)

    def may_rescale(self, rtol: float) -> bool:
        """Return whether some graph has code that could scale a gradient. Moving it between ranks does not."""
        lines = [line for passes in self.passes for of_pass in passes for line in of_pass]
        powers: dict[str, np.ndarray] = {}
        for name, given, gave in (function for line in lines for function in line.functions):
            powers[name] = powers.get(name, 0) + np.array([given, gave])
        is_kept = all(math.isclose(given, gave, rel_tol=rtol) for given, gave in powers.values())
        return not is_kept or any(line.may_rescale for line in lines)


def _add_rows(totals: np.ndarray, numbers: np.ndarray, values: np.ndarray) -> None:
    """A parameter seldom comes twice in a pass, and `add.at` is several times slower."""
    if len(set(numbers.tolist())) == len(numbers):
        totals[numbers] += values
    else:
        np.add.at(totals, numbers, values)
