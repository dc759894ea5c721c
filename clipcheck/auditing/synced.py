"""Compares the gradients, before any clipping, with those of an unsharded copy of the model."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from torch import Tensor

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.inner_products import RankComparison, compare_on_rank
from clipcheck.auditing.local_model import LocalModel
from clipcheck.capture.given_params import LocalParam
from clipcheck.core.causes import Cause
from clipcheck.core.floats import FORMATS, ROUNDOFFS, coarsest
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.precision import Precision, noise_floors
from clipcheck.core.verdict import CheckName, Verdict
from clipcheck.diagnosis.factors import axis_divisors
from clipcheck.diagnosis.gradients import WrongGradients, diagnose_gradients
from clipcheck.judge.differences import Differences, Miss, PieceDifference, worst_replicas
from clipcheck.judge.reference import TensorComparison, Tolerance

_CANCELLATION = 1e-7
"""Inner products in float64 show a gradient of zeros as at most this share of the reference's."""


def _pieces(param: ParamLayout, of_rank: Mapping[int, RankComparison]) -> list[PieceDifference]:
    """Plain shards have no known place in the whole, so only the norm of all of them together is compared."""
    misses = {rank: Miss.of_inner_products(*seen.products) for rank, seen in of_rank.items() if seen.products}
    replicas = {rank: param.parts[rank].replica for rank in misses}
    first = of_rank[min(of_rank)]
    if misses and not first.has_place:
        norm = math.hypot(*(misses[ranks[0]].across for ranks in param.copies()))
        reference = first.reference_length
        whole = Miss(reference, norm - reference, 0.0) if reference else Miss(0.0, 0.0, norm)
        misses, replicas = dict.fromkeys(misses, whole), dict.fromkeys(misses, ())
    pieces = []
    for rank, miss in misses.items():
        is_zero = math.hypot(miss.reference_norm + miss.along, miss.across) <= _CANCELLATION * miss.reference_norm
        pieces.append(PieceDifference(param.name, (rank,), replicas[rank], miss, not miss.distance, is_zero))
    return pieces


class Synced:
    """The gradients that are loaded, beside the reference's. Making one is a collective."""

    def __init__(
        self,
        channel: Channel,
        params: Sequence[ParamLayout],
        model: LocalModel,
        counterparts: Mapping[LocalParam, Tensor],
        declared_dtypes: Collection[str],
        rtol: float | None,
    ) -> None:
        ours = {
            name: compare_on_rank(model, name, counterparts[param], channel.size)
            for name, param in model.params.items()
        }
        gathered = channel.gather((ours, list(declared_dtypes)), tuple[dict[str, RankComparison], list[str]])
        self._params, self._given_rtol = params, rtol
        self._pieces: list[PieceDifference] = []
        compared: dict[ParamLayout, RankComparison] = {}
        signs = []
        for param in params:
            of_rank = {rank: seen[param.name] for rank, (seen, _) in enumerate(gathered) if param.name in seen}
            signs += [seen.came_from_16_bits for seen in of_rank.values()]
            if pieces := _pieces(param, of_rank):
                self._pieces += pieces
                compared[param] = of_rank[min(of_rank)]
        self._names = [param.name for param in compared]
        self._sizes = np.array([seen.reference_size for seen in compared.values()])
        self._is_placed = np.array([seen.has_place for seen in compared.values()], bool)
        self._is_stray = np.array([seen.reference_length is None for seen in compared.values()], bool)
        self._differences = Differences.of_pieces(self._names, worst_replicas(self._pieces))
        self.reference_norm = math.hypot(*self._differences.reference_norm)

        dtypes = {dtype for param, seen in compared.items() for dtype in (param.dtype, seen.reference_dtype)}
        stored = coarsest(dtypes & FORMATS.keys())
        computed = {stored}.union(*(declared for _, declared in gathered))
        if computed.isdisjoint({"bf16", "fp16"}) and signs.count(True) > signs.count(False):
            computed.add("bf16")
        self.precision = Precision(max(computed, key=ROUNDOFFS.__getitem__), None, stored)
        shapes = [(param.name, param.shape) for param in compared]
        roundoff = self.precision.roundoff if rtol is None else rtol**2
        self._atol = noise_floors(shapes, self._sizes, self._differences.reference_norm, roundoff)
        angles = self._differences.angle[self._differences.reference_norm > self._atol]
        self.rtol = self.precision.measured_rtol(angles) if rtol is None else float(rtol)
        """How far a gradient may be from the reference's, as a share of that."""

    @property
    def factors(self) -> dict[str, float]:
        """The multiple of the reference's that comes closest to each gradient, where both are finite."""
        is_known = (self._differences.reference_norm > 0) & np.isfinite(self._differences.distance)
        return {self._names[number]: float(self._differences.factor[number]) for number in np.flatnonzero(is_known)}

    def _compare(self, factor: float) -> tuple[TensorComparison, list[PieceDifference]]:
        """Compare the gradients with `factor` times the reference's."""
        pieces = []
        for piece in self._pieces:
            norm, along, across = piece.miss
            pieces.append(piece._replace(miss=Miss(factor * norm, along + (1 - factor) * norm, across)))
        norm_rtol, atol = self.precision.norm_rtol if self._given_rtol is None else self.rtol, factor * self._atol
        tolerance = Tolerance(self.rtol, norm_rtol, atol, self.precision.zero_atol(atol, self._sizes))
        differences = Differences.of_pieces(self._names, worst_replicas(pieces))
        return TensorComparison(self._names, self._sizes, differences, tolerance), pieces

    def judge(self, factor: float = 1.0) -> Verdict:
        """Make the check `synced`, against `factor` times the reference."""
        comparison, pieces = self._compare(factor)
        return comparison.verdict(CheckName.SYNCED, pieces, self.precision.stored)

    def diagnose(self, factor: float, axes: Mapping[str, int]) -> list[Cause]:
        """Return why the gradients differ from `factor` times the reference's. `axes` has no pp."""
        comparison, _ = self._compare(factor)
        rtol = np.full(len(self._names), self.rtol)
        gradients = WrongGradients(
            comparison,
            is_wrong=comparison.is_wrong,
            is_stray=self._is_stray,
            is_telling=~comparison.is_noise,
            is_placed=self._is_placed,
            max_angle=rtol,
            factor_rtol=rtol,
            divisors=axis_divisors(axes),
            params=self._params,
            hint=lambda errors: "16-bits" if errors.max() < Precision("bf16").rtol else "other-inputs",
        )
        return diagnose_gradients(gradients)

    def adds_up(self, name: str) -> bool:
        """Return whether a parameter's replicas would give the reference's gradient if they were summed or averaged."""
        misses = [piece.miss for piece in self._pieces if piece.param == name]
        mean = Miss.joined(misses).factor
        return any(math.isclose(mean * count, 1, rel_tol=self.rtol) for count in range(1, len(misses) + 1))
