"""Screens every element of a clipped gradient on its own device, and keeps the few that decide the checks.

Judging the sample gives the verdict that judging all the elements would give. The device only ranks rows of elements,
by quantities that need no bound, and the judge's `worst_elements` chooses among the best rows. A bound matters in one
case: the largest relative error may be allowed, as it is among subnormals, while a smaller one is not. Then the chunks
that a cheap test cannot clear go to `worst_elements` whole. So does every chunk of a Partial gradient.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipcheck.auditing.chunks import ROW, Chunk, Elements, Workspace, join_checksums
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
_EXPONENT_BITS = 0x7FF << 52


class Selection(NamedTuple):
    """Some elements of a gradient before and after a clip, in order, with Partial terms added."""

    positions: np.ndarray
    before: np.ndarray
    after: np.ndarray
    magnitude: np.ndarray
    """The sum of the sizes of the terms before the clip."""


def sample(before: Elements, after: Elements, expected: Expected, workspace: Workspace) -> tuple[Selection, int]:
    """Return the elements that decide the checks, and the checksum of all the elements after the clip.

    The gradient must have elements. This is a collective if it is Partial.
    """
    sampler = _Sampler(before, after, expected, workspace)
    is_partial = before.terms > 1 or after.terms > 1
    if is_partial or before.tensor.numel() <= FEW_ELEMENTS:
        return sampler.on_host(before.chunks())
    return sampler.on_device()


class _Sampler:
    def __init__(self, before: Elements, after: Elements, expected: Expected, workspace: Workspace) -> None:
        self._before, self._after, self._expected, self._workspace = before, after, expected, workspace
        self._dtype = dtype_name(before.tensor)

    def on_host(self, chunks: Sequence[Chunk]) -> tuple[Selection, int]:
        """Let the judge choose among all the elements of some chunks."""
        selections, checksums = [], []
        for chunk in chunks:
            before, after = to_numpy(self._before.summed(chunk)), self._after.summed(chunk)
            checksums.append(self._workspace.checksum(after))
            magnitude = abs(before)
            if self._before.add_terms:
                magnitude = to_numpy(self._before.add_terms(self._before.own(chunk).abs()))
            positions = np.arange(chunk.start, chunk.stop)
            selections.append(self._worst(Selection(positions, before, to_numpy(after), magnitude)))
        return self._worst_of_all(selections), join_checksums(checksums)

    def on_device(self) -> tuple[Selection, int]:
        """Score every row on the device, and let the judge choose among the first best row by each score."""
        chunks, bests, checksums = self._before.chunks(), [], []
        for chunk in chunks:
            after = self._after.own(chunk)
            checksums.append(self._workspace.checksum(after))
            bests.append(self._score_rows(self._before.own(chunk), after).max(1))
        scores = torch.stack([best.values for best in bests]).cpu().numpy()
        rows = torch.stack([best.indices for best in bests]).cpu().numpy()
        spans = []
        for score, index in enumerate(scores.argmax(0)):
            start = chunks[index].start + rows[index, score] * ROW
            spans.append(np.arange(start, min(start + ROW, chunks[index].stop)))
        positions = np.unique(np.concatenate(spans))
        before = to_numpy(self._before.at(positions))
        selection = self._worst(Selection(positions, before, to_numpy(self._after.at(positions)), abs(before)))
        if math.isfinite(self._expected.norm):
            doubtful = [chunk for chunk, is_doubtful in zip(chunks, scores[:, -1], strict=True) if is_doubtful]
            if doubtful and not self._largest_error_fails(selection):
                selection = self._worst_of_all([selection, self.on_host(doubtful)[0]])
        return selection, join_checksums(checksums)

    def _score_rows(self, given: Tensor, clipped: Tensor) -> Tensor:
        """Return several scores for each row of a chunk. If the norm is finite, the last marks the doubtful rows."""
        workspace = self._workspace
        before, after = workspace.load(0, given), workspace.load(1, clipped)
        work, more = workspace.rows(2, len(before)), workspace.rows(3, len(before))
        changed = torch.sub(after, before, out=work).abs_().amax(1) != 0
        not_finite = ~torch.abs(after, out=work).amax(1).isfinite()
        largest = torch.abs(before, out=work).amax(1)
        if not math.isfinite(self._expected.norm):
            return torch.stack([changed, not_finite, ~largest.isfinite()]).double()

        # The judge reads the factor off the largest power of two, if that is more than half of the largest element.
        top = largest.amax()
        power_of_two = top / (2 * torch.frexp(top).mantissa)
        witness = torch.where(work.sub_(power_of_two).abs_().amin(1) == 0, power_of_two, 0.0)

        coefficient = self._expected.coefficient
        narrow = torch.mul(before, float(round_to(coefficient, self._dtype)), out=work)
        is_inexact = self._round(narrow, given.dtype).ne_(after)
        wanted = before.mul_(coefficient)
        is_inexact.mul_(self._round(more.copy_(wanted), given.dtype).ne_(after))

        miss = after.sub_(wanted).abs_().nan_to_num_(nan=math.inf, posinf=math.inf)
        size = wanted.abs_()
        # An element is surely allowed if it is within the relative bound, give or take half the smallest subnormal.
        bound = 0.999 * self._expected.bounds.element(self._dtype)
        excess = torch.sub(miss, size, alpha=bound, out=more).amax(1)
        error = miss.div_(size).nan_to_num_(nan=0.0, posinf=math.inf)
        worst = error.amax(1)
        worst_inexact = error.mul_(is_inexact).amax(1)
        doubtful = (excess > 2.0 ** FORMATS[self._dtype].lowest_exponent / 2) | worst.isinf()
        return torch.stack([changed, not_finite, largest, witness, worst, worst_inexact, doubtful])

    def _round(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        """Round float64 rows in place to the nearest values of a dtype, using buffer 4."""
        if dtype == torch.float64:
            return values
        if dtype == torch.float32:
            return values.copy_(self._workspace.rows(4, len(values), dtype).copy_(values))
        # A cast to 16 bits rounds twice. Adding a number whose last place is the dtype's rounds once.
        shift = self._workspace.rows(4, len(values))
        torch.bitwise_and(values.view(torch.int64), _EXPONENT_BITS, out=shift.view(torch.int64))
        shift.clamp_(min=torch.finfo(dtype).smallest_normal)
        factor = 1.5 * 2.0 ** (53 - FORMATS[self._dtype].digits)
        return values.add_(shift, alpha=factor).sub_(shift, alpha=factor)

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

    def _largest_error_fails(self, selection: Selection) -> bool:
        """Ask the judge whether the worst element that is outside its bound is also the worst of all."""
        verdict = check_gradients(Observation(self._expected, [], [], [], None, None, [self._as_shard(selection)], []))
        (largest,) = verdict.params.values()
        grads = verdict.checks[CheckName.GRADS]
        return grads.grade is Grade.OUTSIDE and grads.error == largest < math.inf
