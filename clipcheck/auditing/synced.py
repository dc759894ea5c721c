"""Compares the gradients, before any clipping, with those of an unsharded copy of the model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from clipcheck.auditing.channel import Channel
from clipcheck.auditing.holdings import Holding, chunks, named_tensors
from clipcheck.auditing.job_layout import JobLayout
from clipcheck.auditing.measuring import Disagreement, Measures
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.floats import FORMATS, NAMES, coarsest
from clipcheck.core.geometry import window
from clipcheck.diagnosis import syncing
from clipcheck.diagnosis.evidence import Cause, unexplained
from clipcheck.fixtures.observing import box_of
from clipcheck.judge.training import MULTIPLE, Share, compare_tensors


def find_counterparts(reference: Any, holdings: Sequence[Holding]) -> list[Tensor]:
    """The reference's parameter for each of this rank's."""
    named = dict(named_tensors(reference, "reference", aliases=True))
    if all(parameter.grad is None for parameter in named.values()):
        raise InputError("the reference has no gradients. Call backward() on it too, with the whole global batch.")
    found = []
    for holding in holdings:
        name, shape = holding.facts.name, holding.parameter.shape
        whole = named.get(name)
        if whole is None:
            raise InputError(f"the reference has no {name}.{suggest(name, named)} Give Facts(name=...) to match them.")
        if isinstance(whole, DTensor) or whole is holding.parameter:
            raise InputError(f"the reference's {name} is sharded, or is the model's own. Copy it before wrapping.")
        if whole.shape != shape and holding.facts.split_over is None:
            raise InputError(
                f"{name} has shape {tuple(shape)}, but {tuple(whole.shape)} in the reference. "
                "If it is a shard, give it Facts(split_over=...)."
            )
        found.append(whole)
    return found


def _compare(holding: Holding, whole: Tensor) -> list[Any]:
    """The reference's length, size and dtype, then this rank's |due|², (got - due)·due and |got - due|²."""
    due = whole.grad if whole.grad is not None else torch.zeros((), device="cpu").expand(whole.shape)
    facts = [math.sqrt(sum(float(c @ c) for _, c in chunks(whole.grad))), whole.numel(), str(whole.dtype)]
    if holding.facts.split_over is not None or (holding.grad is None and whole.grad is None):
        return facts
    if isinstance(holding.tensor, DTensor) and holding.tensor.device_mesh.get_coordinate() is None:
        return facts
    sums = np.zeros(3)
    with np.errstate(all="ignore"):
        for _, right, got in chunks(due[window(box_of(holding.tensor))], holding.given(1) if holding.grad else None):
            miss = -right if got is None else got - right
            sums += right @ right, miss @ right, miss @ miss
    return [*facts, *sums.tolist()]


def _in_a_plane(square: float, cross: float, miss: float) -> tuple[np.ndarray, np.ndarray]:
    """Two vectors of two elements, with the same lengths and angle as the real ones: got, and due."""
    length = math.sqrt(square)
    along = cross / length if length else 0.0
    return np.array([length + along, math.sqrt(max(miss - along * along, 0.0))]), np.array([length, 0.0])


class Synced:
    def __init__(
        self,
        channel: Channel,
        survey: JobLayout,
        measures: Measures,
        pairs: Sequence[tuple[Holding, Tensor]],
        rtol: float | None,
    ) -> None:
        told = channel.gather([_compare(*pair) for pair in pairs])
        self._survey = survey
        self._shares: dict[str, list[Share]] = {}
        lengths, sizes, dtypes = {}, {}, set()
        for logical in survey.logicals:
            name, shares = logical.name, []
            for rank, (index, entry) in logical.holders.items():
                lengths[name], sizes[name], dtype, *sums = told[rank][index]
                if sums:
                    shares.append(Share(name, rank, survey.shard_of(rank, entry), *_in_a_plane(*sums)))
                elif rank in measures.of[name]:  # a plain shard has no known place in the whole, so lengths must do
                    shares.append(Share(name, rank, 0, *np.array([[measures.whole_length(name)], [lengths[name]]])))
                if shares:
                    self._shares[name] = shares
                    dtypes |= {entry.dtype or "fp64", NAMES.get(dtype.removeprefix("torch."), "fp64")}
        self._dtype = coarsest(dtypes)
        self._rtol = math.sqrt(FORMATS[self._dtype].roundoff) if rtol is None else rtol
        # A gradient that is zero in theory, such as an attention key's bias, holds only its neighbours' rounding.
        noise = MULTIPLE * self._rtol**2 * math.hypot(*lengths.values()) / math.sqrt(max(1, sum(sizes.values())))
        allowed = {name: self._rtol * lengths[name] + noise * math.sqrt(sizes[name]) for name in self._shares}
        self.verdict = compare_tensors("synced", self._all(self._shares), lengths, allowed, self._dtype)

    def _all(self, names: Sequence[str] | Mapping[str, Any]) -> list[Share]:
        return [share for name in names for share in self._shares[name]]

    def adds_up(self, disagreement: Disagreement) -> bool:
        """Whether copies that differ would give the reference if they were summed or averaged."""
        shares = self._shares.get(disagreement.logical.name, [])
        square = sum(share.due[0] ** 2 for share in shares)
        mean = sum(share.got[0] * share.due[0] for share in shares) / square if square else math.nan
        return any(math.isclose(mean * n, 1, rel_tol=self._rtol) for n in range(1, len(shares) + 1))

    def explain(self) -> Cause:
        wrong = list(self.verdict.wrong)
        factors = syncing.common_factors(self._all(wrong), self._rtol)
        if factors[wrong[0]] is not None:
            names, factor = syncing.alike(factors, wrong[0], self._rtol)
            sizes = {f"the size of `{axis}`": size for axis, size in self._survey.axis_sizes.items() if axis != "pp"}
            return syncing.off_by(names, factor, len(names) == len(self._shares), sizes, self._rtol)
        check = self.verdict.checks["synced"]
        hint = "Check that the reference had the same weights and global batch, and that dropout is off"
        if max(self.verdict.params[name] for name in wrong) < math.sqrt(FORMATS["bf16"].roundoff):
            hint = "Differences this small also come from computing in 16 bits or TF32; if so, pass rtol=0.06"
        return unexplained(f"{check.message}. {hint}")
