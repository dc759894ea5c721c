"""Measures the true norm of gradients that no rank holds whole, and whether their copies agree."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.local_model import LocalModel
from clipcheck.capture.chunks import Elements, Workspace, join_checksums
from clipcheck.capture.positions import plain_piece
from clipcheck.capture.powers import power_in_place, torch_error, total_power
from clipcheck.capture.summarising import Summarisers
from clipcheck.core import bounds, reference
from clipcheck.core.disagreements import Difference, Disagreement
from clipcheck.core.expected import ClipArguments, Expected, expect_from_norms
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.pieces import SIDE, Summary
from clipcheck.core.precision import Precision, long_sum_multiple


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


def _root(power: float, p: float) -> float:
    if math.isinf(p):
        return power
    return math.sqrt(power) if p == 2 else power ** (1 / p)


def measure(elements: Elements, p: float, workspace: Workspace, has_copies: bool = True) -> Measure:
    """Measure a gradient that lies on its device. This is a collective if it is Partial."""
    powers, term_powers, checksums = [], [], []
    for chunk in elements.chunks():
        values = elements.summed(chunk)
        if has_copies:
            checksums.append(workspace.checksum(values))
        powers.append(power_in_place(workspace.load("wide", values), p))
        if elements.terms > 1:
            term_powers.append(power_in_place(workspace.load("wide", elements.own(chunk)), p))
    power = total_power(powers, p)
    term_power = total_power(term_powers, p) if elements.terms > 1 else power
    error = torch_error(elements.tensor, p, _root(term_power, p) / elements.scale)
    return Measure(power, term_power, error, join_checksums(checksums))


def _summarise(elements: Elements, workspace: Workspace, summarisers: Summarisers) -> Summary:
    """Summarise this rank's elements in float64, as one flat tensor. This is a collective if they are Partial."""
    whole = plain_piece("", [elements.tensor.numel()], "fp64")
    square, sketch = 0.0, np.zeros(SIDE * SIDE)
    for chunk in elements.chunks():
        piece = dataclasses.replace(whole, span=(chunk.start, chunk.stop))
        values = workspace.load("wide", elements.summed(chunk))
        summary = summarisers[values.device].summarise(piece, values, [2.0], with_checksum=False)
        with np.errstate(all="ignore"):
            square, sketch = square + summary.powers[2.0], sketch + summary.sketch
    return Summary(whole, {2.0: square}, sketch, None)


class Measures:
    """What all the ranks measured of the gradients times `scale`. Making one is a collective."""

    def __init__(
        self, channel: Channel, params: Sequence[ParamLayout], model: LocalModel, p: float, scale: float = 1.0
    ) -> None:
        self.scale, self._channel, self._model, self._p = scale, channel, model, p
        self._params = [param for param in params if param.live]
        copies = {param.name: param.copies() for param in self._params}
        self.copied = {param.name for param in self._params if len(copies[param.name]) < len(param.live)}
        """The parameters of which several ranks hold the same elements."""
        model.load(scale)
        self.local = {
            name: measure(model.loaded(name), p, model.workspace(param.device), name in self.copied)
            for name, param in model.params.items()
            if param.is_live
        }
        """This rank's measures, by parameter."""
        of_rank = channel.gather(self.local, dict[str, Measure])
        self.loss_scale = next((scale for scale in channel.gather(model.loss_scale, float) if scale != 1), 1.0)
        """The scale that some of the gradients carry. They are measured without it."""
        self.unequal_copies: list[tuple[ParamLayout, list[int]]] = []
        """The copies that do not have the same bits: each parameter, with the ranks that hold one of its shards."""
        self.norms: dict[str, float] = {}
        """The norm of each gradient that has elements."""
        self._summands: list[bounds.Summand] = []
        self._errors: list[float] = []
        for param in self._params:
            shards = []
            for ranks in copies[param.name]:
                shards.append([of_rank[rank][param.name] for rank in ranks])
                if len({copy.checksum for copy in shards[-1]}) > 1:
                    self.unequal_copies.append((param, ranks))
            self._add(param, shards)

    def _add(self, param: ParamLayout, shards: Sequence[Sequence[Measure]]) -> None:
        """Note a gradient's norm and its relative error, given the measures of every copy of each shard."""
        low, high = _norm_range(shards, self._p)
        if any(param.parts[rank].size for rank in param.live):
            self.norms[param.name] = high
        additions = math.ceil(math.log2(max(2, math.prod(param.shape))))
        self._summands.append(bounds.Summand(param.dtype, high, additions))
        multiple = float(long_sum_multiple(len(shards)))
        largest_error = max(copy.torch_error for copies in shards for copy in copies)
        self._errors.append(multiple * largest_error + (1 - low / high if high else 0.0))

    def disagreements(self) -> list[Disagreement]:
        """Return the copies that differ by more than rounding. Replicated work on GPUs need not give the same bits.

        This is a collective, and the gradients must still be loaded.
        """
        if not self.unequal_copies:
            return []
        model, names, summarisers = self._model, {param.name for param, _ in self.unequal_copies}, Summarisers()
        local = {
            name: _summarise(model.loaded(name), model.workspace(model.params[name].device), summarisers)
            for name in self.local
            if name in names
        }
        summaries = self._channel.gather(local, dict[str, Summary])
        differing: dict[str, Disagreement] = {}
        for param, (first, *others) in self.unequal_copies:
            one = summaries[first][param.name]
            apart = [rank for rank in others if _are_apart(one, summaries[rank][param.name], param.dtype)]
            if apart:
                # The clearest pair lies along a single axis, and the innermost axes are those of the placement.
                other = min(apart, key=lambda rank: _distance(param, first, rank))
                differing.setdefault(param.name, Disagreement(param, (first, other), Difference.VALUES))
        return list(differing.values())

    def expected(self, max_norm: float, eps: float) -> Expected:
        """Return what one device gives for these gradients."""
        p, norms = self._p, [summand.norm for summand in self._summands]
        with np.errstate(all="ignore"):
            total = reference.norm(np.array(norms), p)
        measured = 0.0
        if 0 < total < math.inf:
            measured = sum((norm / total) ** p * error for norm, error in zip(norms, self._errors, strict=True))
        return expect_from_norms(total, self._summands, ClipArguments(p, max_norm, eps), self._channel.size, measured)


def _norm_range(shards: Sequence[Sequence[Measure]], p: float) -> tuple[float, float]:
    """Return a gradient's norm by the smallest copy of each shard, and by the largest."""
    powers = [[copy.power for copy in copies] for copies in shards]
    if math.isnan(sum(map(sum, powers))):
        return math.nan, math.nan
    lows, highs = map(min, powers), map(max, powers)
    return (max(lows), max(highs)) if math.isinf(p) else (_root(sum(lows), p), _root(sum(highs), p))


def is_at(norm: float, threshold: float, expected: Expected) -> bool:
    """Return whether a norm is the one that clipping at this threshold leaves."""
    if not 100 * expected.eps < threshold < math.inf:  # so near to epsilon, clipping leaves no one norm
        return False
    slack = expected.bounds.element(expected.dtype) * threshold + expected.eps
    return 0 < norm < math.inf and abs(norm - threshold) <= slack


def _are_apart(one: Summary, other: Summary, dtype: str) -> bool:
    """Return whether two copies differ by more than rounding. A sketch is about SIDE times as long as its tensor."""
    if math.isfinite(one.powers[2.0]) != math.isfinite(other.powers[2.0]):
        return True
    distance, length = math.dist(one.sketch, other.sketch) / SIDE, math.sqrt(one.powers[2.0])
    return distance > Precision(dtype).rtol * length


def _distance(param: ParamLayout, one: int, other: int) -> tuple[int, bool]:
    axes = param.axes_between(one, other)
    return len(axes), axes[0] not in param.placement.axes
