"""Screens every element of a clipped gradient on its own device, and keeps the few that decide the checks.

Judging the sample gives the verdict that judging all the elements would give. The device only ranks rows of elements,
and the judge's own table of errors chooses among the best rows.

1. The first pass ranks rows by quantities that need no bound. It is enough if the largest relative error decides the
   grade, or if every element is exactly rounded and within the relative bound.
2. Otherwise a smaller error may decide. A second pass finds the largest that is not exactly rounded.
3. Among subnormals, a smaller error may even be the only one that is not allowed. So the chunks that the second pass
   cannot clear go to that table whole. Small gradients and Partial ones go there at once.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipcheck.capture.chunks import ROW, Chunk, Elements, Workspace, join_checksums
from clipcheck.capture.tensors import dtype_name, to_numpy
from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS, round_to
from clipcheck.core.param_layout import RankLayout
from clipcheck.core.shards import ClippedShard
from clipcheck.judge.gradients import ElementTable

FEW_ELEMENTS = 8 * ROW
"""Screening a gradient of up to this size would keep most of it anyway."""
_BATCH = 16
"""So many gradients share one table. For a single one, the calls would cost far more than the arithmetic."""
_EXPONENT_BITS = 0x7FF << 52
_Best = tuple[Tensor, Tensor]
"""For each kind of score, the highest in a chunk, and the first row that has it."""


class Chosen(NamedTuple):
    """Some elements of a gradient before and after a clip, in order, with Partial terms added."""

    positions: np.ndarray
    before: np.ndarray
    after: np.ndarray
    magnitude: np.ndarray
    """The sum of the sizes of the terms before the clip."""

    def take(self, indices: np.ndarray) -> "Chosen":
        """Return some of these elements."""
        return Chosen(*(column[indices] for column in self))


class _Worst(NamedTuple):
    """The elements that decide the checks among some candidates, and the largest errors of two kinds, or -1."""

    elements: Chosen
    error_not_allowed: float = -1.0
    error_not_exact: float = -1.0


def sample(samplers: Sequence["Sampler"], expected: Expected) -> list[Chosen]:
    """Return the elements of each gradient that decide the checks. This is a collective if any is Partial."""
    chosen: dict[Sampler, Chosen] = {}
    for start in range(0, len(samplers), _BATCH):
        batch = samplers[start : start + _BATCH]
        # Screening empties a CPU's cache, and a GPU need not be waited for, so all are screened before any is read.
        screened = [sampler.screen() for sampler in batch]
        by_kind: dict[tuple[str, int], dict[Sampler, Chosen]] = {}
        for sampler, bests in zip(batch, screened, strict=True):
            by_kind.setdefault(sampler.kind, {})[sampler] = sampler.candidates(bests)
        for (dtype, terms), candidates in by_kind.items():
            worst = _worst_of_each(list(candidates.values()), dtype, terms, expected)
            chosen.update(zip(candidates, map(Sampler.finish, candidates, worst), strict=True))
    return [chosen[sampler] for sampler in samplers]


def _worst_of_each(candidates: Sequence[Chosen], dtype: str, terms: int, expected: Expected) -> list[_Worst]:
    """Let the judge choose among the candidates of several gradients at once."""
    joined = _join(candidates)
    stops = itertools.accumulate(len(of_gradient.positions) for of_gradient in candidates)
    spans = list(itertools.starmap(slice, itertools.pairwise([0, *stops])))
    marks = [~np.isfinite(joined.before), ~np.isfinite(joined.after), joined.before != joined.after]
    if not math.isfinite(expected.norm):
        return [_Worst(joined.take(_most_marked(marks, span))) for span in spans]
    part = RankLayout((), None, (), (0,))
    shards = [
        ClippedShard("", (0,), dtype, part, before, magnitude, terms, after=after)
        for _, before, after, magnitude in candidates
    ]
    table = ElementTable(shards, expected)
    not_allowed = np.where(table.outside, table.error, -1)
    not_exact = np.where(table.is_exact(slice(None)), -1, table.error)
    is_witness = np.zeros(len(table.error), bool)
    is_witness[table.witnesses] = True
    marks += [table.error, not_allowed, not_exact, table.outside, table.size, is_witness]
    return [
        _Worst(joined.take(_most_marked(marks, span)), not_allowed[span].max(), not_exact[span].max()) for span in spans
    ]


def _most_marked(marks: Sequence[np.ndarray], span: slice) -> np.ndarray:
    """Return the index within a span at which each mark is first at its highest, in order and once each."""
    return np.array(sorted({span.start + mark[span].argmax() for mark in marks}))


def _join(parts: Sequence[Chosen]) -> Chosen:
    return parts[0] if len(parts) == 1 else Chosen(*map(np.concatenate, zip(*parts, strict=True)))


@functools.lru_cache(maxsize=16)
def _rounded(value: float, dtype: str) -> float:
    return float(round_to(value, dtype))


def _row_max(sizes: Tensor) -> Tensor:
    """Values with no sign sort as their bits do, with NaN last, and in 16 bits integers are faster."""
    return sizes.view(torch.int16).amax(1).view(sizes.dtype) if sizes.dtype.itemsize == 2 else sizes.amax(1)


def _inf_unless_finite(values: Tensor) -> Tensor:
    """Turn finite values into 0 and the others into inf, in place."""
    return values.mul_(0).nan_to_num_(nan=math.inf)


def round_rows(values: Tensor, dtype: torch.dtype, workspace: Workspace) -> Tensor:
    """Return float64 rows rounded to a dtype, and overwrite them. A plain cast to 16 bits would round twice."""
    rounded = workspace.empty("rounded", values.shape, dtype)
    if dtype.itemsize == 2:
        # Adding a number whose last place is the dtype's, and taking it away again, rounds once.
        shift = workspace.empty("shift", values.shape)
        torch.bitwise_and(values.view(torch.int64), _EXPONENT_BITS, out=shift.view(torch.int64))
        shift.clamp_(min=torch.finfo(dtype).smallest_normal)
        factor = 1.5 * 2.0 ** (53 - FORMATS[dtype_name(rounded)].digits)
        values.add_(shift, alpha=factor).sub_(shift, alpha=factor)
    return rounded.copy_(values)


class Sampler:
    """Screens one gradient, which must have elements."""

    def __init__(
        self, before: Elements, after: Elements, expected: Expected, workspace: Workspace, has_copies: bool = True
    ) -> None:
        self._before, self._after, self._expected, self._workspace = before, after, expected, workspace
        self._dtype, self._has_copies = dtype_name(before.tensor), has_copies
        self.kind = self._dtype, before.terms
        """Gradients of one kind can share a table."""
        self._is_small = before.tensor.numel() <= FEW_ELEMENTS
        self._chunks = before.chunks()
        self._narrow_coefficient = _rounded(expected.coefficient, self._dtype)
        self._surely_allowed = 0.999 * expected.bounds.element(self._dtype)
        self._checksums: dict[int, Tensor] = {}
        self._first_pass: np.ndarray | None = None

    @property
    def checksum(self) -> int:
        """That of the gradient after the clip, once it is sampled. It is 0 unless the gradient has copies."""
        return join_checksums(list(self._checksums.values()))

    def screen(self) -> list[_Best]:
        """Make the first pass, unless the gradient is small or Partial."""
        is_partial = self._before.terms > 1 or self._after.terms > 1
        return [] if self._is_small or is_partial else self._best_rows(self._first_scores)

    def candidates(self, screened: Sequence[_Best]) -> Chosen:
        """Return elements among which the worst usually are. This is a collective if the gradient is Partial."""
        if self._is_small:
            return _join([self._read(chunk) for chunk in self._chunks])
        if not screened:
            return self._on_host(self._chunks)
        candidates, self._first_pass = self._read_rows(screened)
        return candidates

    def finish(self, worst: _Worst) -> Chosen:
        """Given the worst of the candidates, make as many further passes as the gradient needs."""
        if self._first_pass is None or not math.isfinite(self._expected.norm):
            return worst.elements
        largest_error, is_any_inexact = self._first_pass.max(0)[-2:]
        if largest_error <= self._surely_allowed:
            is_decided = not is_any_inexact or worst.error_not_exact == largest_error
        else:
            is_decided = worst.error_not_allowed == largest_error
        if is_decided:
            return worst.elements
        inexact, scores = self._read_rows(self._best_rows(self._second_scores))
        candidates = [worst.elements, inexact]
        if doubtful := list(itertools.compress(self._chunks, scores[:, -1])):
            candidates.append(self._on_host(doubtful))
        joined = _join(candidates)
        return self._worst(joined.take(np.unique(joined.positions, return_index=True)[1]))

    def _worst(self, candidates: Chosen) -> Chosen:
        return _worst_of_each([candidates], *self.kind, self._expected)[0].elements

    def _on_host(self, chunks: Sequence[Chunk]) -> Chosen:
        """Let the judge choose among all the elements of each chunk."""
        return _join([self._worst(self._read(chunk)) for chunk in chunks])

    def _read(self, chunk: Chunk) -> Chosen:
        before = to_numpy(self._before.summed(chunk))
        after, magnitude = to_numpy(self._read_after(chunk)), abs(before)
        if self._before.add_terms:
            magnitude = to_numpy(self._before.add_terms(self._before.own(chunk).abs()))
        return Chosen(np.arange(chunk.start, chunk.stop), before, after, magnitude)

    def _read_after(self, chunk: Chunk) -> Tensor:
        values = self._after.summed(chunk)
        if self._has_copies and chunk.start not in self._checksums:
            self._checksums[chunk.start] = self._workspace.checksum(values)
        return values

    def _best_rows(self, score: Callable[[Tensor, Tensor], list[Tensor]]) -> list[_Best]:
        bests = []
        for chunk in self._chunks:
            given = self._workspace.as_rows("given", self._before.own(chunk))
            clipped = self._workspace.as_rows("clipped", self._read_after(chunk))
            highest, rows = torch.stack(score(given, clipped)).max(1)
            bests.append((highest, rows))
        return bests

    def _read_rows(self, bests: Sequence[_Best]) -> tuple[Chosen, np.ndarray]:
        """Return the elements of the first best row by each score, and each chunk's best scores."""
        scores, rows = (torch.stack(of_chunks).double().cpu().numpy() for of_chunks in zip(*bests, strict=True))
        spans = {}
        for column, index in enumerate(scores.argmax(0).tolist()):
            chunk = self._chunks[index]
            start = chunk.start + int(rows[index, column]) * ROW
            spans[start] = min(start + ROW, chunk.stop)
        positions = np.concatenate([np.arange(*span) for span in sorted(spans.items())])
        before, after = to_numpy(self._before.at(positions)), to_numpy(self._after.at(positions))
        return Chosen(positions, before, after, abs(before)), scores

    def _first_scores(self, given: Tensor, clipped: Tensor) -> list[Tensor]:
        """The last two are the largest error, and whether an element differs from the product in the dtype."""
        work = self._workspace.empty("narrow", given.shape, given.dtype)
        is_changed = _row_max(torch.ne(clipped, given, out=work))
        spoilt = _inf_unless_finite(_row_max(torch.abs(clipped, out=work)))
        largest = _row_max(torch.abs(given, out=work))
        if not math.isfinite(self._expected.norm):
            return [is_changed, spoilt, _inf_unless_finite(largest)]
        # The judge reads the factor off the largest power of two, if that is more than half of the largest element.
        top = largest.amax().double()
        power_of_two = top.div_(torch.frexp(top).mantissa.mul_(2)).nan_to_num_()
        witness = _row_max(work.eq_(power_of_two)).mul_(power_of_two)
        is_inexact = _row_max(self._differs_from_narrow(given, clipped))
        error = self._error(*self._miss(given, clipped)).amax(1).add_(spoilt)
        return [is_changed, spoilt, largest, witness, error, is_inexact]

    def _second_scores(self, given: Tensor, clipped: Tensor) -> list[Tensor]:
        """Return each row's largest error that is not exactly rounded, and whether it may hold one not allowed."""
        workspace = self._workspace
        miss, wanted = self._miss(given, clipped)
        work = workspace.load("work", wanted)
        is_inexact = round_rows(work, given.dtype, workspace)
        is_inexact.ne_(clipped).mul_(self._differs_from_narrow(given, clipped))
        # An element is surely allowed if it is within the relative bound, give or take half the smallest subnormal.
        excess = torch.sub(miss.abs_(), wanted.abs_(), alpha=self._surely_allowed, out=work).amax(1)
        error = self._error(miss, wanted)
        is_cleared = (excess <= 2.0 ** FORMATS[self._dtype].lowest_exponent / 2) & error.amax(1).isfinite()
        worst_inexact = error.mul_(work.copy_(is_inexact)).amax(1).nan_to_num_(nan=0.0, posinf=math.inf)
        return [worst_inexact, (~is_cleared).double()]

    def _differs_from_narrow(self, given: Tensor, clipped: Tensor) -> Tensor:
        """Return 1 where an element is not the product with the coefficient, both in the dtype, and 0 elsewhere."""
        work = self._workspace.empty("narrow", given.shape, given.dtype)
        return torch.mul(given, self._narrow_coefficient, out=work).ne_(clipped)

    def _miss(self, given: Tensor, clipped: Tensor) -> tuple[Tensor, Tensor]:
        wanted = self._workspace.load("wanted", given).mul_(self._expected.coefficient)
        return self._workspace.load("wide", clipped).sub_(wanted), wanted

    @staticmethod
    def _error(miss: Tensor, wanted: Tensor) -> Tensor:
        """Turn `miss` into relative errors in place. A zero that stays zero has none, and nor has NaN."""
        return miss.div_(wanted).abs_().nan_to_num_(nan=0.0, posinf=math.inf)
