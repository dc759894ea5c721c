"""Calls the user's function, and brings what it did to the judge and to the diagnosis.

Each rank screens its own gradients in full, and shares only the few elements of each that decide the checks.
"""

import functools
import math
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from clipcheck.api import Clipper, Context
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.holdings import Holding, chunks
from clipcheck.auditing.job_layout import JobLayout
from clipcheck.auditing.measuring import Measures, checksum
from clipcheck.core.floats import FORMATS
from clipcheck.core.rank_states import RanksFailed, RankState
from clipcheck.core.records import Call, Expected, Piece, Reading, Whole
from clipcheck.diagnosis.evidence import NEVER_CLIPS, ProbeFailed, Spike, Variant, power
from clipcheck.fixtures.observing import count_operations, read_norm
from clipcheck.judge import judge_call
from clipcheck.judge.gradients import telling_elements

T = TypeVar("T")


def _screen(holding: Holding, scale: float, expected: Expected) -> str | list[Any]:
    """Words for a flaw, or the checksum and the telling elements: their positions, before, after and magnitude."""
    found = holding.found()
    if isinstance(found, str) or not holding.is_live:
        return found if isinstance(found, str) else ""

    def telling(rows: Sequence[np.ndarray]) -> np.ndarray:
        piece = Piece("", (), holding.dtype, 0, rows[1], rows[2], rows[3] if holding.parts > 1 else None, holding.parts)
        chosen = telling_elements(piece, expected)
        return np.array([row[chosen] for row in rows])

    total, samples = 0, []
    sizes = holding.given(scale, sizes=True) if holding.parts > 1 else None
    for start, before, after, magnitude in chunks(holding.given(scale), found, sizes):
        total = checksum(after, total)
        positions = np.arange(start, start + before.size)
        samples.append(telling([positions, before, after, before if magnitude is None else magnitude]))
    if len(samples) > 1:
        samples = [telling(list(np.concatenate(samples, axis=1)))]
    return [total, *samples[0].tolist()] if samples else ""


class Trials:
    """Every method is collective, and gives the same answer on every rank."""

    def __init__(
        self,
        channel: Channel,
        survey: JobLayout,
        holdings: Sequence[Holding],
        clipper: Clipper,
        context: Context,
        norm_type: Any,
        timeout: float,
    ) -> None:
        self.channel, self.survey, self.holdings, self.p = channel, survey, holdings, float(norm_type)
        self._clipper, self._context, self._norm_type, self._timeout = clipper, context, norm_type, timeout

    def _together(self, step: Callable[[], T]) -> T:
        """Raises `RanksFailed` on every rank if the step raises on any."""
        try:
            value = step()
        except Exception as error:
            summary = f"{type(error).__name__}: {error}".strip().splitlines()[0][:300]
            try:
                told = self.channel.gather([summary, traceback.format_exc()[-4000:]], self._timeout)
            except TimeoutError:
                raise RuntimeError(
                    f"clipcheck.audit: the clip raised {summary} on rank {self.channel.rank}, and other ranks have "
                    f"not come back from it in {self._timeout:g} s. They are probably waiting for this one in a "
                    "collective, so the job cannot go on. This rank's gradients and weights are as they were."
                ) from error
        else:
            told = self.channel.gather(None)
            if not any(told):
                return value
        states = (RankState(r, "raised", *own) if own else RankState(r, "returned") for r, own in enumerate(told))
        raise RanksFailed("error", states)

    def read(self, max_norm: float) -> Reading:
        """Call the function on whatever gradients are loaded, and read this rank's norm."""
        parameters, operations = [holding.parameter for holding in self.holdings], count_operations()

        def call() -> tuple[Any, int]:
            value = self._clipper.clip(parameters, max_norm, self._norm_type, self._context)
            return value, count_operations() - operations

        value, collectives = self._together(call)
        return self._together(lambda: read_norm(self._clipper, value))._replace(collectives=collectives)

    def call(self, measures: Measures, max_norm: float) -> Call:
        expected = measures.expected(max_norm, self._clipper.eps)
        for holding in self.holdings:
            holding.load(measures.scale)
        try:
            reading = self.read(max_norm)
        except RanksFailed as failure:
            if math.isfinite(expected.norm):
                raise
            return Call(expected, [Reading(raised=state.detail) for state in failure.ranks], [])
        with torch.no_grad():
            screened = [_screen(holding, measures.scale, expected) for holding in self.holdings]
            touched = [f"the weight {holding.name}" for holding in self.holdings if not holding.weight.is_intact()]
        told = self.channel.gather([reading._replace(touched=tuple(touched[:1])), screened])
        flaws: list[list[tuple[str, str]]] = [[] for _ in told]
        pieces = []
        for logical in self.survey.logicals:
            for rank, (index, entry) in logical.holders.items():
                seen = told[rank][1][index]
                if isinstance(seen, str):
                    flaws[rank] += [(logical.name, seen)] * bool(seen)
                    continue
                total, positions, *rows = seen
                before, after, magnitude = map(np.array, rows)
                measure, parts = measures.of[logical.name][rank], self.survey.parts_of(rank, entry)
                copy = (self.survey.shard_of(rank, entry), measure.checksum)
                whole = Whole(list(map(int, positions)), power(np.array([measure.norm]), self.p), total)
                sizes = magnitude if parts > 1 else None
                pieces.append(Piece(logical.name, (rank,), entry.dtype, copy, before, after, sizes, parts, whole))
        readings = [Reading(*own)._replace(flaws=tuple(flaws[rank])) for rank, (own, _) in enumerate(told)]
        return Call(expected, readings, pieces)


class AuditLab:
    """The diagnosis's way to call the function again. Every rank runs the same diagnosis, so they stay in step."""

    def __init__(self, trials: Trials, measures: Measures, expected: Expected) -> None:
        self._trials, self._measures, self._expected = trials, measures, expected
        logicals = [logical for logical in trials.survey.logicals if measures.of[logical.name]]
        self.members = list(map(trials.survey.member, logicals))
        rank = trials.channel.rank
        self._own = {each.name: trials.holdings[each.holders[rank][0]] for each in logicals if rank in each.holders}
        self._memo: dict[Hashable, Any] = {}

    def powers(self, name: str, summed: bool) -> np.ndarray:
        found = np.zeros(self._trials.channel.size)
        for rank, measure in self._measures.of[name].items():
            found[rank] = power(np.array([measure.norm]), self._trials.p) if summed else measure.unsummed
        return found

    def probe(self, probes: Sequence[Sequence[Spike]]) -> list[np.ndarray]:
        trials, found = self._trials, []
        limit = min(NEVER_CLIPS, FORMATS[self._expected.dtype].largest)
        for spikes in probes:
            for holding in trials.holdings:
                holding.load(0)
            for spike in spikes:
                if (value := spike.values[trials.channel.rank]) and (grad := self._own[spike.param].grad):
                    grad.memory[np.unravel_index(spike.element, grad.memory.shape)] = value
            try:
                found.append(np.array(trials.channel.gather(trials.read(limit).norm), dtype=float))
            except RanksFailed as failure:
                raise ProbeFailed(str(failure)) from failure
        return found

    def remember(self, key: Hashable, measure: Callable[[], T]) -> T:
        if key not in self._memo:
            self._memo[key] = measure()
        return self._memo[key]

    def _failed(self, scale: float, max_norm: float) -> list[str]:
        def measure() -> list[str]:
            trials, measures = self._trials, self._measures
            if scale != 1:
                measures = Measures(trials.channel, trials.survey, trials.holdings, scale, trials.p)
            try:
                return judge_call(trials.call(measures, max_norm)).failed()
            except RanksFailed as failure:
                raise ProbeFailed(str(failure)) from failure

        return self.remember((scale, max_norm), measure)

    @property
    def twins(self) -> list[Variant]:
        norm, limit = self._expected.norm, self._expected.max_norm
        if not 0 < norm < math.inf or limit is None:
            return []
        scale = 2.0 ** round(math.log2(8 / norm))
        candidates = [("threshold", not 0.01 < limit / norm < 0.9, 1.0, norm / 3)]
        candidates.append(("scale", not 1e-2 < norm < 200, scale, limit * scale))
        return [Variant(name, functools.partial(self._failed, *given)) for name, on, *given in candidates if on]
