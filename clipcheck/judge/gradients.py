"""The checks on what the call did: `coefficient`, `grads`, `replicas_agree` and `untouched`."""

import functools
import itertools
import math
from collections.abc import Hashable, Iterable, Sequence

import numpy as np

from clipcheck.core.expected import Expected
from clipcheck.core.floats import FORMATS, round_to, spacing
from clipcheck.core.observation import Observation
from clipcheck.core.scalings import ScaledPiece
from clipcheck.core.shards import ClippedShard, Shard
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge.norms import relative_error

_Row = tuple[ClippedShard | ScaledPiece, float | None, float, bool]
"""A piece, the factor on it if that shows, its relative error, and whether it is outside its bound."""


def check_gradients(call: Observation) -> Verdict:
    """Make the four checks on a call whose expected norm is finite. Summaries decide only two of them."""
    if call.scaled:
        return _check_summaries(call)
    shards = [shard for shard in call.clipped if shard.before.size]
    checks = {
        CheckName.REPLICAS_AGREE: check_replicas((shard, shard.after) for shard in shards),
        CheckName.UNTOUCHED: _check_untouched(call, shards),
    }
    tables = [
        ElementTable([shard for shard in shards if shard.dtype == dtype], call.expected)
        for dtype in sorted({shard.dtype for shard in shards})
    ]
    checks[CheckName.GRADS] = _check_flaws(call) or _worst([table.check_elements() for table in tables])
    checks[CheckName.COEFFICIENT] = _worst([table.check_factors() for table in tables])
    return _verdict(checks, [row for table in tables for row in table.rows()], call.expected.coefficient)


def _verdict(checks: dict[CheckName, Check], rows: Iterable[_Row], coefficient: float) -> Verdict:
    coefficients: dict[int, float] = {}
    params: dict[str, float] = {}
    wrong: dict[str, dict[int, float]] = {}
    for shard, factor, error, outside in rows:
        params[shard.param] = max(params.get(shard.param, 0.0), error)
        for rank in shard.ranks:
            if outside:
                wrong.setdefault(shard.param, {})[rank] = math.nan if factor is None else factor
            furthest = abs(coefficients.get(rank, coefficient) - coefficient)
            if factor is not None and not abs(factor - coefficient) < furthest:
                coefficients[rank] = factor
    return Verdict(checks, coefficients, params, wrong)


def _check_summaries(call: Observation) -> Verdict:
    """Make `coefficient` and `grads`. A ratio of two norms is not exact, so neither is bitwise."""
    coefficient, pieces = call.expected.coefficient, call.scaled
    bound_of = functools.cache(call.expected.bounds.element)
    bounds = [bound_of(piece.dtype) for piece in pieces]
    errors = [relative_error(piece.factor, coefficient) for piece in pieces]
    is_off = [not piece.has_factor(coefficient, bound) for piece, bound in zip(pieces, bounds, strict=True)]
    shares = np.divide(errors, bounds)
    worst = int(np.argmax(np.where(is_off, shares, -1.0) if any(is_off) else shares))
    factors = Check(BOUNDED, errors[worst], bounds[worst])
    if is_off[worst]:
        message = f"{_place(pieces[worst])} was scaled by {pieces[worst].factor!r}; should be {coefficient!r}"
        ranks = _ranks_of(itertools.compress(pieces, is_off))
        factors = Check(OUTSIDE, errors[worst], bounds[worst], None, message, ranks)
    grads = factors
    if turned := [piece for piece in pieces if piece.angle]:
        widest = max(turned, key=lambda piece: piece.angle)
        message = (
            f"the optimizer consumed a gradient for {_place(widest)} "
            "that is no multiple of the one that the clip was given"
        )
        grads = Check(OUTSIDE, widest.angle, message=message, ranks=_ranks_of(turned))
    rows = (
        (piece, piece.factor, math.hypot(error, piece.angle), off or piece.angle > 0)
        for piece, error, off in zip(pieces, errors, is_off, strict=True)
    )
    return _verdict({CheckName.COEFFICIENT: factors, CheckName.GRADS: grads}, rows, coefficient)


def _place(piece: ClippedShard | ScaledPiece) -> str:
    return f"{piece.param} on {name_ranks(piece.ranks)}"


def _ranks_of(pieces: Iterable[ClippedShard | ScaledPiece]) -> tuple[int, ...]:
    return tuple(sorted({rank for piece in pieces for rank in piece.ranks}))


class ElementTable:
    """All the shards of one dtype, end to end, so that each step is one array operation."""

    def __init__(self, shards: Sequence[ClippedShard], expected: Expected) -> None:
        self.shards = shards
        self.dtype = shards[0].dtype
        self.coefficient = coefficient = expected.coefficient
        sizes = [shard.before.size for shard in shards]
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.before = np.concatenate([shard.before for shard in shards])
        self.after = np.concatenate([shard.after for shard in shards])
        self.size = np.abs(self.before)
        format = FORMATS[self.dtype]
        terms: int | np.ndarray = 1
        self.scale = self.size
        if any(shard.terms > 1 for shard in shards):
            terms = np.repeat([shard.terms for shard in shards], sizes)
            self.scale = np.concatenate([abs(p.before) if p.magnitude is None else p.magnitude for p in shards])
        self.bound = expected.bounds.element(self.dtype)
        # An error in the coefficient moves the sum; the roundings of a Partial's terms move each term.
        allowed = coefficient * (self.bound * self.size + terms * format.roundoff * (self.scale - self.size))
        allowed += (terms - 1) * format.roundoff * coefficient * self.scale
        if coefficient:
            underflow = 2.0**format.lowest_exponent
            allowed += underflow * (self.scale + terms * (self.scale > 0))
        with np.errstate(all="ignore"):
            miss = np.abs(self.after - coefficient * self.before)
            self.outside = ~(miss <= allowed)
            self.error = np.where(miss == 0, 0.0, miss / (coefficient * self.scale))
            self.error[np.isnan(self.error)] = np.inf
        self.witnesses = self._find_witnesses(sizes)

    def _find_witnesses(self, sizes: list[int]) -> np.ndarray:
        """In each shard, the element that shows the factor best: a power of two shows it exactly."""
        score = np.where(np.frexp(self.size)[0] == 0.5, 2.0, 1.0) * self.size
        if self.scale is not self.size:
            score = score * (self.size / np.maximum(self.scale, 1e-300)) ** 2
        best = np.flatnonzero(score == np.repeat(np.maximum.reduceat(score, self.starts), sizes))
        return best[np.searchsorted(best, self.starts)]

    def rows(self) -> list[_Row]:
        at = self.witnesses
        factors = [a / b if b else None for a, b in zip(self.after[at].tolist(), self.before[at].tolist(), strict=True)]
        errors = np.maximum.reduceat(self.error, self.starts).tolist()
        outside = np.logical_or.reduceat(self.outside, self.starts).tolist()
        return list(zip(self.shards, factors, errors, outside, strict=True))

    def check_elements(self) -> Check:
        return self._check(slice(None), factors=False)

    def check_factors(self) -> Check:
        return self._check(self.witnesses[self.size[self.witnesses] > 0], factors=True)

    def is_exact(self, where: slice | np.ndarray) -> np.ndarray:
        """One device rounds the coefficient to the dtype first, or keeps it wide: both count as bitwise."""
        before, after, narrow = self.before[where], self.after[where], float(round_to(self.coefficient, self.dtype))
        return (after == round_to(self.coefficient * before, self.dtype)) | (
            after == round_to(narrow * before, self.dtype)
        )

    def _check(self, where: slice | np.ndarray, factors: bool) -> Check:
        before, after, error = self.before[where], self.after[where], self.error[where]
        if not before.size:
            return Check(BITWISE, 0.0, self.bound, 0.0)
        exact, outside = self.is_exact(where), self.outside[where]
        if exact.all() and not outside.any():
            return Check(BITWISE, float(error.max()), self.bound, 0.0)
        positions = np.arange(self.before.size)[where]
        worst = int(np.argmax(np.where(outside if outside.any() else ~exact, error, -1.0)))
        index = int(np.searchsorted(self.starts, positions[worst], side="right")) - 1
        shard = self.shards[index]
        got, was = float(after[worst]), float(before[worst])
        step = float(spacing(self.coefficient * self.scale[where][worst], self.dtype))
        ulps = abs(got - float(round_to(self.coefficient * was, self.dtype))) / step if math.isfinite(got) else math.inf
        place = _place(shard)
        if factors:
            message = f"{place} was scaled by {got / was!r}; should be {self.coefficient!r}"
        else:
            element = shard.position(positions[worst] - self.starts[index])
            message = f"{place}, local element {element}: {was!r} became {got!r}; should be {self.coefficient * was!r}"
        at_fault = np.unique(np.searchsorted(self.starts, positions[outside], side="right") - 1)
        ranks = _ranks_of(self.shards[index] for index in at_fault)
        return Check(OUTSIDE if ranks else BOUNDED, float(error[worst]), self.bound, ulps, message, ranks)


def _worst(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: check.severity, default=Check(BITWISE, 0.0, 0.0, 0.0))


def _check_flaws(call: Observation) -> Check | None:
    if not call.flaws:
        return None
    return Check(OUTSIDE, message=str(call.flaws[0]), ranks=tuple(sorted({flaw.rank for flaw in call.flaws})))


def check_replicas(copies: Iterable[tuple[Shard, np.ndarray]]) -> Check:
    """Check that shards with one replica key hold equal values. Each comes with the values that are meant."""
    first: dict[Hashable, tuple[Shard, np.ndarray]] = {}
    for shard, values in copies:
        other, others = first.setdefault((shard.param, shard.part.replica), (shard, values))
        ranks = (*other.ranks, *shard.ranks)
        if other.sample and shard.sample:
            if other.sample.checksum == shard.sample.checksum:
                continue
            message = f"{shard.param} differs between {name_ranks(other.ranks)} and {name_ranks(shard.ranks)}"
            return Check(OUTSIDE, message=f"{message}; copies should be equal", ranks=ranks)
        if other is shard or other.part.box != shard.part.box or others.tobytes() == values.tobytes():
            continue
        differs = (others != values) & ~(np.isnan(others) & np.isnan(values))
        if differs.any():
            at = int(np.argmax(differs))
            message = (
                f"{shard.param}, local element {at}, is {float(others[at])!r} on {name_ranks(other.ranks)} "
                f"and {float(values[at])!r} on {name_ranks(shard.ranks)}; copies should be equal"
            )
            return Check(OUTSIDE, message=message, ranks=ranks)
    return Check()


def check_weights(call: Observation) -> Check:
    """Check that nothing but the gradients was written."""
    ranks = tuple(rank for rank, reading in enumerate(call.readings) if reading.touched)
    if not ranks:
        return Check()
    what = call.readings[ranks[0]].touched[0]
    return Check(OUTSIDE, message=f"{what} changed on {name_ranks(ranks)}; should not", ranks=ranks)


def _check_untouched(call: Observation, shards: Sequence[ClippedShard]) -> Check:
    weights = check_weights(call)
    if weights.grade == OUTSIDE or not call.expected.leaves_alone:
        return weights
    changed = [shard for shard in shards if not np.array_equal(shard.before, shard.after)]
    if not changed:
        return Check()
    shard = changed[0]
    at = int(np.argmax(shard.before != shard.after))
    message = (
        f"{_place(shard)}, local element {shard.position(at)}: "
        f"{float(shard.before[at])!r} became {float(shard.after[at])!r}; below the threshold it should keep its bits"
    )
    return Check(OUTSIDE, message=message, ranks=_ranks_of(changed))
