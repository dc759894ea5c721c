"""The true norm of gradients that no rank holds whole, and whether their copies agree."""

import itertools
import math
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import torch

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.holdings import CHUNK, Holding, chunks
from clipcheck.auditing.job_layout import JobLayout, Logical
from clipcheck.core import bounds, reference
from clipcheck.core.floats import FORMATS, coarsest
from clipcheck.core.records import Expected
from clipcheck.diagnosis.evidence import power
from clipcheck.judge.training import MULTIPLE

_DIRECTIONS = np.random.default_rng(0).standard_normal((4, CHUNK))


class Measure(NamedTuple):
    """Of one rank's part of one gradient."""

    norm: float
    own_error: float
    """How far torch's own norm of these elements is from that, in fp32 or wider, relative to it."""
    unsummed: float
    """The power of this rank's own Partial part."""
    checksum: int
    length: float
    shadow: list[float]
    """Projections on fixed random directions: the distance between two shadows is about that between the tensors."""


class Disagreement(NamedTuple):
    logical: Logical
    ranks: tuple[int, int]
    how: str


def checksum(values: np.ndarray, so_far: int) -> int:
    return zlib.crc32((values + 0.0).data, so_far)  # adding zero makes -0.0 into 0.0


def _measure(holding: Holding, scale: float, p: float) -> Measure | None:
    if not holding.is_live:
        return None
    assert holding.grad is not None
    values, norms, total, square, shadow = holding.given(scale), [], 0, 0.0, np.zeros(len(_DIRECTIONS))
    with np.errstate(all="ignore"):
        for _, chunk in chunks(values):
            norms.append(reference.norm(chunk, p))
            total, square = checksum(chunk, total), square + float(chunk @ chunk)
            shadow += _DIRECTIONS[:, : chunk.size] @ chunk
        norm = reference.norm(np.array(norms), p)
        own = [reference.norm(chunk, p) for _, chunk in chunks(holding.grad.bits)] if holding.parts > 1 else norms
        unsummed = power(np.array(own), p)
    own_error = 0.0
    if 0 < norm < math.inf and math.isfinite(p):
        wide = torch.promote_types(holding.grad.bits.dtype, torch.float32)
        torchs = float(torch.linalg.vector_norm(values.to(holding.grad.memory.device, wide), p))
        own_error = abs(torchs / norm - 1) if 0 < torchs < math.inf else 0.0
    return Measure(norm, own_error, unsummed, total, math.sqrt(square), shadow.tolist())


class Measures:
    """What all the ranks measured, for the gradients times `scale`."""

    def __init__(
        self, channel: Channel, survey: JobLayout, holdings: Sequence[Holding], scale: float, p: float
    ) -> None:
        told = channel.gather([_measure(holding, scale, p) for holding in holdings])
        self.scale, self._survey, self._p, self._ranks = scale, survey, p, channel.size
        self.of: dict[str, dict[int, Measure]] = {}
        """By parameter and rank."""
        self._shards: dict[str, list[list[int]]] = {}
        """For each parameter, the ranks that hold each of its shards."""
        for logical in survey.logicals:
            own = {rank: told[rank][index] for rank, (index, _) in logical.holders.items()}
            self.of[logical.name] = {rank: Measure(*measure) for rank, measure in own.items() if measure}
            shards: dict[tuple[int, ...], list[int]] = {}
            for rank in self.of[logical.name]:
                shards.setdefault(survey.shard_of(rank, logical.holders[rank][1]), []).append(rank)
            self._shards[logical.name] = list(shards.values())

    def _copies(self) -> Iterable[tuple[Logical, list[int]]]:
        return ((logical, ranks) for logical in self._survey.logicals for ranks in self._shards[logical.name])

    @property
    def copies_are_bitwise(self) -> bool:
        return all(len({self.of[each.name][rank].checksum for rank in ranks}) == 1 for each, ranks in self._copies())

    def disagreements(self) -> list[Disagreement]:
        """Copies that differ by more than rounding: replicated work on GPUs need not give the same bits."""
        found: dict[str, Disagreement] = {}
        for logical, ranks in self._copies():
            own, tolerance = self.of[logical.name], math.sqrt(FORMATS[logical.entry.dtype].roundoff)
            if len({own[rank].checksum for rank in ranks}) == 1:
                continue
            apart = [
                (one, other)
                for one, other in itertools.product(ranks[:1], ranks[1:])
                if math.dist(own[one].shadow, own[other].shadow) > 2 * tolerance * own[one].length
                or math.isfinite(own[one].length) != math.isfinite(own[other].length)
            ]
            if apart:
                pair = min(apart, key=lambda pair: self._survey.axis_between(logical, *pair) is None)
                found.setdefault(logical.name, Disagreement(logical, pair, "holds different values on"))
        return list(found.values())

    def expected(self, max_norm: float, eps: float) -> Expected:
        p, summands, errors = self._p, [], []
        with np.errstate(all="ignore"):
            for logical in (logical for logical in self._survey.logicals if self.of[logical.name]):
                own, shards = self.of[logical.name], self._shards[logical.name]
                norms = [[own[rank].norm for rank in ranks] for ranks in shards]
                low, high = (reference.norm(np.array(list(map(pick, norms))), p) for pick in (np.min, np.max))
                size = max(2, math.prod(logical.entry.shape))
                summands.append(bounds.Summand(logical.entry.dtype, high, math.ceil(math.log2(size))))
                # Long sums lose more than a tree of additions would, so the loss is measured. On the CPU it grows
                # almost as the square of the length, and a right function may take the norm of the gathered tensor.
                multiple = max(MULTIPLE, 2 * min(len(shards), 8) ** 2)
                errors.append(multiple * max(m.own_error for m in own.values()) + (1 - low / high if high else 0.0))
            norm = reference.norm(np.array([summand.norm for summand in summands]), p)
        dtype = coarsest({summand.dtype for summand in summands}, norm)
        if not math.isfinite(norm):
            return Expected(norm, math.nan, max_norm, eps, dtype, bounds.Bounds(0.0, 0.0))
        derived = bounds.derive(summands, p, self._ranks, norm)
        shares = [(summand.norm / norm) ** p if norm else 0.0 for summand in summands]
        measured = sum(share * error for share, error in zip(shares, errors, strict=True))
        widened = bounds.Bounds(derived.norm + measured, derived.coefficient + measured)
        return Expected(norm, reference.coefficient(norm, max_norm, eps), max_norm, eps, dtype, widened)

    def whole_length(self, name: str) -> float:
        """The 2-norm of one gradient."""
        return math.hypot(*(self.of[name][ranks[0]].length for ranks in self._shards[name]))


def absences(survey: JobLayout) -> list[Disagreement]:
    """Parameters that should be alike on all the ranks of a stage, and that some lack."""
    found = []
    for logical in survey.logicals:
        entry = logical.entry
        live = [rank for rank, (_, own) in logical.holders.items() if own.elements is not None]
        if not live or entry.placement.endswith("a shard"):
            continue
        due = [r for r, stage in enumerate(survey.stage_of) if stage in (entry.tied or [survey.stage_of[live[0]]])]
        shards = {survey.shard_of(rank, logical.holders[rank][1]) for rank in live}
        for rank in due:
            own = logical.holders[rank][1] if rank in logical.holders else None
            if own is None:
                how = "is held by only one of"
            elif own.shape != entry.shape:
                how = "has different shapes on"
            elif own.elements is None and survey.is_on_mesh(rank, own) and survey.shard_of(rank, own) in shards:
                how = "has a gradient on only one of"
            else:
                continue
            found.append(Disagreement(logical, (live[0], rank), how))
            break
    return found
