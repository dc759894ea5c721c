"""Measures the true norm of gradients that no rank holds whole, and whether their copies agree."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.job_layout import Difference, Disagreement
from clipcheck.auditing.local_model import LocalModel
from clipcheck.capture.chunks import ROW, Elements, Workspace, join_checksums, move
from clipcheck.core import bounds, reference
from clipcheck.core.expected import ClipArguments, Expected, expect_from_norms
from clipcheck.core.floats import FORMATS
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.precision import MULTIPLE

_DIRECTIONS = 4


class Measure(NamedTuple):
    """What one rank measured of its part of one gradient."""

    power: float
    """The sum of |g|^p or, for the inf norm, the largest |g|, with Partial terms added."""
    term_power: float
    """The same, of this rank's own Partial term."""
    torch_error: float
    """The relative error of torch's own norm of this rank's elements, in fp32 or wider."""
    checksum: int
    """It is 0 where no other rank has a copy to compare it with."""


class _Sketch(NamedTuple):
    """A part of a gradient, projected on fixed random directions. Sketches are about as far apart as their parts."""

    length: float
    projections: list[float]


def _chunk_power(rows: Tensor, p: float) -> Tensor:
    if math.isinf(p):
        return rows.abs_().amax()
    return rows.mul_(rows).sum() if p == 2 else rows.abs_().pow_(p).sum()


def _total_power(of_chunks: list[Tensor], p: float) -> float:
    if not of_chunks:
        return 0.0
    powers = torch.stack(of_chunks)
    return float(powers.amax() if math.isinf(p) else powers.sum())


def _root(power: float, p: float) -> float:
    if math.isinf(p):
        return power
    return math.sqrt(power) if p == 2 else power ** (1 / p)


def measure(elements: Elements, p: float, workspace: Workspace, has_copies: bool = True) -> Measure:
    """Measure a gradient that lies on its device. This is a collective if it is Partial."""
    powers, term_powers, checksums = [], [], []
    for chunk in elements.chunks():
        rows = workspace.as_rows("given", elements.summed(chunk))
        if has_copies:
            checksums.append(workspace.checksum(rows))
        powers.append(_chunk_power(workspace.load("wide", rows), p))
        if elements.terms > 1:
            term_powers.append(_chunk_power(workspace.load("wide", elements.own(chunk)), p))
    power = _total_power(powers, p)
    term_power = _total_power(term_powers, p) if elements.terms > 1 else power
    return Measure(power, term_power, _torch_error(elements, _root(term_power, p), p), join_checksums(checksums))


def _torch_error(elements: Elements, norm: float, p: float) -> float:
    if math.isinf(p) or not 0 < norm < math.inf:
        return 0.0
    values = elements.tensor
    got = elements.scale * float(
        torch.linalg.vector_norm(values, p, dtype=torch.promote_types(values.dtype, torch.float32))
    )
    return abs(got / norm - 1) if 0 < got < math.inf else 0.0


def _sketch(elements: Elements, workspace: Workspace) -> _Sketch:
    random = np.random.default_rng(0)
    directions = torch.from_numpy(random.standard_normal((ROW, _DIRECTIONS))).to(elements.device)
    squares, projections = [], torch.zeros_like(directions[0])
    for chunk in elements.chunks():
        rows = workspace.load("wide", elements.summed(chunk))
        signs = move(torch.from_numpy(random.choice([-1.0, 1.0], (len(rows), _DIRECTIONS))), elements.device)
        projections += (rows @ directions * signs).sum(0)
        squares.append(_chunk_power(rows, 2))
    return _Sketch(math.sqrt(_total_power(squares, 2)), projections.tolist())


class Measures:
    """What all the ranks measured of the gradients times `scale`. Making one is a collective."""

    def __init__(
        self, channel: Channel, params: Sequence[ParamLayout], model: LocalModel, p: float, scale: float = 1.0
    ) -> None:
        self.scale, self._channel, self._model, self._p = scale, channel, model, p
        self._params = [param for param in params if param.live]
        self.copied = {param.name for param in self._params if len(param.copies()) < len(param.live)}
        """The parameters of which several ranks hold the same elements."""
        model.load(scale)
        self.own = {
            name: measure(model.loaded(name), p, model.workspace(param.device), name in self.copied)
            for name, param in model.params.items()
            if param.is_live
        }
        """This rank's measures, by parameter."""
        said = channel.gather((self.own, model.loss_scale), tuple[dict[str, Measure], float])
        self._of_rank = [own for own, _ in said]
        self.loss_scale = next((scale for _, scale in said if scale != 1), 1.0)
        """The scale that some of the gradients carry. They are measured without it."""
        self.unequal_copies = [
            (param, ranks)
            for param in self._params
            for ranks in param.copies()
            if len({self._of_rank[rank][param.name].checksum for rank in ranks}) > 1
        ]
        """The copies that do not have the same bits: each parameter, with the ranks that hold one of its shards."""
        self._ranges = {param.name: self._norm_range(param) for param in self._params}
        self.norms = {param.name: self._ranges[param.name][1] for param in self._params if param.sizes.any()}
        """The norm of each gradient that has elements."""

    def _norm_range(self, param: ParamLayout) -> tuple[float, float]:
        """Return the gradient's norm by the smallest copy of each shard, and by the largest."""
        p = self._p
        norms = [[_root(self._of_rank[rank][param.name].power, p) for rank in ranks] for ranks in param.copies()]
        with np.errstate(all="ignore"):
            low, high = (reference.norm(np.array(list(map(pick, norms))), p) for pick in (np.min, np.max))
        return low, high

    def disagreements(self) -> list[Disagreement]:
        """Return the copies that differ by more than rounding. Replicated work on GPUs need not give the same bits.

        This is a collective, and the gradients must still be loaded.
        """
        if not self.unequal_copies:
            return []
        model, names = self._model, {param.name for param, _ in self.unequal_copies}
        own = {
            name: _sketch(model.loaded(name), model.workspace(model.params[name].device))
            for name in self.own
            if name in names
        }
        sketches = self._channel.gather(own, dict[str, _Sketch])
        found: dict[str, Disagreement] = {}
        for param, (first, *others) in self.unequal_copies:
            one = sketches[first][param.name]
            apart = [rank for rank in others if _are_apart(one, sketches[rank][param.name], param.dtype)]
            if apart:
                # The clearest pair lies along a single axis, and the innermost axes are those of the placement.
                other = min(apart, key=lambda rank: _distance(param, first, rank))
                found.setdefault(param.name, Disagreement(param, (first, other), Difference.VALUES))
        return list(found.values())

    def expected(self, max_norm: float, eps: float) -> Expected:
        """Return what one device gives for these gradients."""
        p, summands, errors = self._p, [], []
        with np.errstate(all="ignore"):
            for param in self._params:
                copies = [[self._of_rank[rank][param.name] for rank in ranks] for ranks in param.copies()]
                low, high = self._ranges[param.name]
                additions = math.ceil(math.log2(max(2, math.prod(param.shape))))
                summands.append(bounds.Summand(param.dtype, high, additions))
                # Long sums lose more than a tree of additions would, so the loss is measured. On the CPU it grows
                # almost as the square of the length, and a right function may take the norm of the gathered tensor.
                multiple = max(MULTIPLE, 2 * min(len(copies), 8) ** 2)
                torch_error = max(each.torch_error for measures in copies for each in measures)
                errors.append(multiple * torch_error + (1 - low / high if high else 0.0))
            norm = reference.norm(np.array([summand.norm for summand in summands]), p)
        measured = 0.0
        if 0 < norm < math.inf:
            measured = sum((each.norm / norm) ** p * error for each, error in zip(summands, errors, strict=True))
        return expect_from_norms(norm, summands, ClipArguments(p, max_norm, eps), self._channel.size, measured)


def is_at(norm: float, threshold: float, expected: Expected) -> bool:
    """Return whether a norm is the one that clipping at this threshold leaves."""
    if not 100 * expected.eps < threshold < math.inf:  # so near to epsilon, clipping leaves no one norm
        return False
    slack = expected.bounds.element(expected.dtype) * threshold + expected.eps
    return 0 < norm < math.inf and abs(norm - threshold) <= slack


def _are_apart(one: _Sketch, other: _Sketch, dtype: str) -> bool:
    if math.isfinite(one.length) != math.isfinite(other.length):
        return True
    return math.dist(one.projections, other.projections) > 2 * math.sqrt(FORMATS[dtype].roundoff) * one.length


def _distance(param: ParamLayout, one: int, other: int) -> tuple[int, bool]:
    axes = param.axes_between(one, other)
    return len(axes), axes[0] not in param.placement.axes
