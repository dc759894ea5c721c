"""Screens every element of a clipped gradient on its own device, and keeps the few that decide the checks.

Judging the sample gives the verdict that judging all the elements would give. The device only ranks rows of elements,
and the judge's `worst_elements` chooses among the best rows.

1. The first pass ranks rows by quantities that need no bound. It is enough if the largest relative error decides the
   grade, or if every element is exactly rounded and within the relative bound.
2. Otherwise a smaller error may decide. A second pass finds the largest that is not exactly rounded.
3. Among subnormals, a smaller error may even be the only one that is not allowed. So the chunks that the second pass
   cannot clear go to `worst_elements` whole. Small gradients and Partial ones go there at once.
"""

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
from clipcheck.core.observation import Observation
from clipcheck.core.param_layout import Part
from clipcheck.core.shards import ClippedShard
from clipcheck.core.verdict import CheckName, Grade
from clipcheck.judge.gradients import check_gradients, worst_elements

FEW_ELEMENTS = 8 * ROW
"""Screening a gradient of up to this size would keep most of it anyway."""
_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_EXPONENT_BITS = 0x7FF << 52


class Selection(NamedTuple):
    """Some elements of a gradient before and after a clip, in order, with Partial terms added."""

    positions: np.ndarray
    before: np.ndarray
    after: np.ndarray
    magnitude: np.ndarray
    """The sum of the sizes of the terms before the clip."""


def sample(
    before: Elements, after: Elements, expected: Expected, workspace: Workspace, has_copies: bool = True
) -> tuple[Selection, int]:
    """Return the elements that decide the checks, and, if it has copies, the gradient's checksum after the clip.

    The gradient must have elements. This is a collective if it is Partial.
    """
    sampler = _Sampler(before, after, expected, workspace, has_copies)
    is_partial = before.terms > 1 or after.terms > 1
    if is_partial or before.tensor.numel() <= FEW_ELEMENTS:
        selection = sampler.on_host(before.chunks())
    else:
        selection = sampler.on_device()
    return selection, join_checksums(list(sampler.checksums.values()))


def _row_max(sizes: Tensor) -> Tensor:
    """Values with no sign sort as their bits do, with NaN last, and integers are faster."""
    return sizes.view(_INTEGERS[sizes.dtype.itemsize]).amax(1).view(sizes.dtype)


def round_rows(values: Tensor, dtype: torch.dtype, workspace: Workspace) -> Tensor:
    """Return float64 rows rounded to a dtype, and overwrite them. A plain cast to 16 bits would round twice."""
    rounded = workspace.rows("rounded", values.shape[0], dtype)
    if dtype.itemsize == 2:
        # Adding a number whose last place is the dtype's, and taking it away again, rounds once.
        shift = workspace.rows("shift", values.shape[0])
        torch.bitwise_and(values.view(torch.int64), _EXPONENT_BITS, out=shift.view(torch.int64))
        shift.clamp_(min=torch.finfo(dtype).smallest_normal)
        factor = 1.5 * 2.0 ** (53 - FORMATS[dtype_name(rounded)].digits)
        values.add_(shift, alpha=factor).sub_(shift, alpha=factor)
    return rounded.copy_(values)


class _Sampler:
    def __init__(
        self, before: Elements, after: Elements, expected: Expected, workspace: Workspace, has_copies: bool
    ) -> None:
        self._before, self._after, self._expected, self._workspace = before, after, expected, workspace
        self._dtype, self._has_copies = dtype_name(before.tensor), has_copies
        self._narrow_coefficient = float(round_to(expected.coefficient, self._dtype))
        self._surely_allowed = 0.999 * expected.bounds.element(self._dtype)
        self.checksums: dict[int, Tensor] = {}

    def _read_after(self, chunk: Chunk) -> Tensor:
        rows = self._workspace.as_rows("clipped", self._after.summed(chunk))
        if self._has_copies and chunk.start not in self.checksums:
            self.checksums[chunk.start] = self._workspace.checksum(rows)
        return rows

    def on_host(self, chunks: Sequence[Chunk]) -> Selection:
        """Let the judge choose among all the elements of some chunks."""
        selections = []
        for chunk in chunks:
            positions, before = np.arange(chunk.start, chunk.stop), to_numpy(self._before.summed(chunk))
            after, magnitude = to_numpy(self._read_after(chunk))[: before.size], abs(before)
            if self._before.add_terms:
                magnitude = to_numpy(self._before.add_terms(self._before.own(chunk).abs()))
            selections.append(self._worst(Selection(positions, before, after, magnitude)))
        return self._worst_of_all(selections)

    def on_device(self) -> Selection:
        """Make as many passes as the gradient needs."""
        selection, scores = self._screen(self._first_scores)
        if not math.isfinite(self._expected.norm):
            return selection
        largest_error, is_any_inexact = scores.max(0)[-2:]
        is_within_bound = largest_error <= self._surely_allowed
        if is_within_bound and not is_any_inexact:
            return selection
        shard = self._as_shard(selection)
        grads = check_gradients(Observation(self._expected, [], [], [], None, None, [shard], [])).checks[
            CheckName.GRADS
        ]
        if grads.error == largest_error and grads.grade is (Grade.BOUNDED if is_within_bound else Grade.OUTSIDE):
            return selection
        inexact, scores = self._screen(self._second_scores)
        selections = [selection, inexact]
        if doubtful := [chunk for chunk, own in zip(self._before.chunks(), scores, strict=True) if own[-1]]:
            selections.append(self.on_host(doubtful))
        return self._worst_of_all(selections)

    def _screen(self, score: Callable[[Tensor, Tensor], list[Tensor]]) -> tuple[Selection, np.ndarray]:
        """Return what the judge chooses among the first best row by each score, and each chunk's best scores."""
        chunks, bests = self._before.chunks(), []
        for chunk in chunks:
            given = self._workspace.as_rows("given", self._before.own(chunk))
            bests.append(torch.stack(score(given, self._read_after(chunk))).max(1))
        scores = torch.stack([best.values for best in bests]).cpu().numpy()
        rows = torch.stack([best.indices for best in bests]).cpu().numpy()
        spans = {}
        for column, index in enumerate(scores.argmax(0)):
            start = chunks[index].start + rows[index, column] * ROW
            spans[start] = np.arange(start, min(start + ROW, chunks[index].stop))
        positions = np.concatenate([spans[start] for start in sorted(spans)])
        before, after = to_numpy(self._before.at(positions)), to_numpy(self._after.at(positions))
        return self._worst(Selection(positions, before, after, abs(before))), scores

    def _first_scores(self, given: Tensor, clipped: Tensor) -> list[Tensor]:
        """The last two are the largest error, and whether an element differs from the product in the dtype."""
        work = self._workspace.rows("narrow", given.shape[0], given.dtype)
        is_changed = _row_max(torch.ne(clipped, given, out=work)).double()
        is_spoilt = ~_row_max(torch.abs(clipped, out=work)).isfinite()
        largest = _row_max(torch.abs(given, out=work)).double()
        if not math.isfinite(self._expected.norm):
            return [is_changed, is_spoilt.double(), (~largest.isfinite()).double()]
        # The judge reads the factor off the largest power of two, if that is more than half of the largest element.
        top = largest.amax()
        power_of_two = torch.where(top > 0, top / (2 * torch.frexp(top).mantissa), 0.0)
        witness = _row_max(work.eq_(power_of_two.to(given.dtype))).double() * power_of_two
        is_inexact = _row_max(self._differs_from_narrow(given, clipped)).double()
        miss, wanted = self._miss(given, clipped)
        error = self._error(miss, wanted).amax(1).masked_fill_(is_spoilt, math.inf)
        return [is_changed, is_spoilt.double(), largest, witness, error, is_inexact]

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
        work = self._workspace.rows("narrow", given.shape[0], given.dtype)
        return torch.mul(given, self._narrow_coefficient, out=work).ne_(clipped)

    def _miss(self, given: Tensor, clipped: Tensor) -> tuple[Tensor, Tensor]:
        wanted = self._workspace.load("wanted", given).mul_(self._expected.coefficient)
        return self._workspace.load("wide", clipped).sub_(wanted), wanted

    @staticmethod
    def _error(miss: Tensor, wanted: Tensor) -> Tensor:
        """Turn `miss` into relative errors in place. A zero that stays zero has none, and nor has NaN."""
        return miss.div_(wanted).abs_().nan_to_num_(nan=0.0, posinf=math.inf)

    def _as_shard(self, selection: Selection) -> ClippedShard:
        terms, part = self._before.terms, Part(selection.before.shape, None, (), (0,))
        magnitude = selection.magnitude if terms > 1 else None
        return ClippedShard("", (0,), self._dtype, part, selection.before, magnitude, terms, after=selection.after)

    def _worst(self, selection: Selection) -> Selection:
        chosen = worst_elements(self._as_shard(selection), self._expected)
        return Selection(*(column[chosen] for column in selection))

    def _worst_of_all(self, selections: Sequence[Selection]) -> Selection:
        if len(selections) == 1:
            return selections[0]
        joined = Selection(*map(np.concatenate, zip(*selections, strict=True)))
        _, order = np.unique(joined.positions, return_index=True)
        return self._worst(Selection(*(column[order] for column in joined)))
