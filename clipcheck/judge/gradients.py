"""The checks on what the call did: `coefficient`, `grads`, `replicas_agree` and `untouched`."""

import math
from collections.abc import Hashable, Sequence

import numpy as np

from clipcheck.core.floats import FORMATS, round_to, spacing
from clipcheck.core.records import BITWISE, BOUNDED, OUTSIDE, Call, Check, Expected, Piece, Verdict
from clipcheck.core.text import name_ranks


def check_gradients(call: Call) -> Verdict:
    pieces = [piece for piece in call.pieces if piece.before.size]
    checks = {"replicas_agree": check_replicas(pieces), "untouched": _check_untouched(call, pieces)}
    tables = [
        _Table([piece for piece in pieces if piece.dtype == dtype], call.expected)
        for dtype in sorted({piece.dtype for piece in pieces})
    ]
    checks["grads"] = _check_flaws(call) or _worst([table.check_elements() for table in tables])
    checks["coefficient"] = _worst([table.check_factors() for table in tables])
    coefficients: dict[int, float] = {}
    params: dict[str, float] = {}
    wrong: dict[str, dict[int, float]] = {}
    due = call.expected.coefficient
    for table in tables:
        for piece, factor, error, outside in table.rows():
            params[piece.param] = max(params.get(piece.param, 0.0), error)
            for rank in piece.ranks:
                if outside:
                    wrong.setdefault(piece.param, {})[rank] = math.nan if factor is None else factor
                if factor is not None and not abs(factor - due) < abs(coefficients.get(rank, due) - due):
                    coefficients[rank] = factor
    return Verdict(checks, coefficients, params, wrong)


def telling_elements(piece: Piece, expected: Expected) -> list[int]:
    """A few elements on which the checks come out as they do on the whole piece."""
    marks = [~np.isfinite(piece.before), ~np.isfinite(piece.after), piece.before != piece.after]
    if not math.isfinite(expected.norm):
        return sorted({int(np.argmax(mark)) for mark in marks})
    table = _Table([piece], expected)
    marks += [table.error, np.where(table.outside, table.error, -1), table.outside, table.size]
    marks.append(np.where(table.is_exact(slice(None)), -1, table.error))
    return sorted({int(table.witnesses[0]), *(int(np.argmax(mark)) for mark in marks)})


class _Table:
    """All the pieces of one dtype, end to end, so that each step is one array operation."""

    def __init__(self, pieces: Sequence[Piece], expected: Expected) -> None:
        self.pieces = pieces
        self.dtype = pieces[0].dtype
        self.due = due = expected.coefficient
        sizes = [piece.before.size for piece in pieces]
        self.starts = np.cumsum([0, *sizes[:-1]])
        self.before = np.concatenate([piece.before for piece in pieces])
        self.after = np.concatenate([piece.after for piece in pieces])
        self.size = np.abs(self.before)
        format = FORMATS[self.dtype]
        parts = max(piece.parts for piece in pieces)
        self.scale = self.size
        if parts > 1:
            self.scale = np.concatenate([abs(p.before) if p.magnitude is None else p.magnitude for p in pieces])
        self.bound = expected.bounds.element(self.dtype)
        # An error in the coefficient moves the sum; the roundings of a Partial's parts move each part.
        allowed = due * (self.bound * self.size + parts * format.roundoff * (self.scale - self.size))
        allowed += (parts - 1) * format.roundoff * due * self.scale
        if due:
            underflow = 2.0**format.lowest_exponent
            allowed += underflow * (self.scale + parts * (self.scale > 0))
        with np.errstate(all="ignore"):
            miss = np.abs(self.after - due * self.before)
            self.outside = ~(miss <= allowed)
            self.error = np.where(miss == 0, 0.0, miss / (due * self.scale))
            self.error[np.isnan(self.error)] = np.inf
        self.witnesses = self._find_witnesses(sizes)

    def _find_witnesses(self, sizes: list[int]) -> np.ndarray:
        """In each piece, the element that shows the factor best: a power of two shows it exactly."""
        score = np.where(np.frexp(self.size)[0] == 0.5, 2.0, 1.0) * self.size
        if self.scale is not self.size:
            score = score * (self.size / np.maximum(self.scale, 1e-300)) ** 2
        best = np.flatnonzero(score == np.repeat(np.maximum.reduceat(score, self.starts), sizes))
        return best[np.searchsorted(best, self.starts)]

    def rows(self) -> list[tuple[Piece, float | None, float, bool]]:
        at = self.witnesses
        factors = [a / b if b else None for a, b in zip(self.after[at].tolist(), self.before[at].tolist(), strict=True)]
        errors = np.maximum.reduceat(self.error, self.starts).tolist()
        outside = np.logical_or.reduceat(self.outside, self.starts).tolist()
        return list(zip(self.pieces, factors, errors, outside, strict=True))

    def check_elements(self) -> Check:
        return self._check(slice(None), factors=False)

    def check_factors(self) -> Check:
        return self._check(self.witnesses[self.size[self.witnesses] > 0], factors=True)

    def is_exact(self, where: slice | np.ndarray) -> np.ndarray:
        """One device rounds the coefficient to the dtype first, or keeps it wide: both count as bitwise."""
        before, after, narrow = self.before[where], self.after[where], float(round_to(self.due, self.dtype))
        return (after == round_to(self.due * before, self.dtype)) | (after == round_to(narrow * before, self.dtype))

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
        piece = self.pieces[index]
        got, was = float(after[worst]), float(before[worst])
        step = float(spacing(self.due * self.scale[where][worst], self.dtype))
        ulps = abs(got - float(round_to(self.due * was, self.dtype))) / step if math.isfinite(got) else math.inf
        place = f"{piece.param} on {name_ranks(piece.ranks)}"
        if factors:
            message = f"{place} was scaled by {got / was!r}; should be {self.due!r}"
        else:
            element = piece.position(positions[worst] - self.starts[index])
            message = f"{place}, local element {element}: {was!r} became {got!r}; should be {self.due * was!r}"
        at_fault = np.unique(np.searchsorted(self.starts, positions[outside], side="right") - 1)
        ranks = tuple(sorted({rank for i in at_fault for rank in self.pieces[i].ranks}))
        return Check(OUTSIDE if ranks else BOUNDED, float(error[worst]), self.bound, ulps, message, ranks)


def _worst(checks: Sequence[Check]) -> Check:
    return max(checks, key=lambda check: check.severity, default=Check(BITWISE, 0.0, 0.0, 0.0))


def _check_flaws(call: Call) -> Check | None:
    ranks = tuple(rank for rank, reading in enumerate(call.readings) if reading.flaws)
    if not ranks:
        return None
    param, flaw = call.readings[ranks[0]].flaws[0]
    return Check(OUTSIDE, message=f"the gradient of {param} on rank {ranks[0]} {flaw}", ranks=ranks)


def check_replicas(pieces: Sequence[Piece]) -> Check:
    first: dict[Hashable, Piece] = {}
    for piece in pieces:
        other = first.setdefault((piece.param, piece.copy), piece)
        if other.whole and piece.whole:
            if other.whole.checksum == piece.whole.checksum:
                continue
            message = f"{piece.param} differs between {name_ranks(other.ranks)} and {name_ranks(piece.ranks)}"
            return Check(OUTSIDE, message=f"{message}; copies should be equal", ranks=(*other.ranks, *piece.ranks))
        if other is piece or other.after.tobytes() == piece.after.tobytes():
            continue
        differs = (other.after != piece.after) & ~(np.isnan(other.after) & np.isnan(piece.after))
        if differs.any():
            at = int(np.argmax(differs))
            message = (
                f"{piece.param}, local element {at}, is {float(other.after[at])!r} on {name_ranks(other.ranks)} "
                f"and {float(piece.after[at])!r} on {name_ranks(piece.ranks)}; copies should be equal"
            )
            return Check(OUTSIDE, message=message, ranks=(*other.ranks, *piece.ranks))
    return Check()


def check_weights(call: Call) -> Check:
    ranks = tuple(rank for rank, reading in enumerate(call.readings) if reading.touched)
    if not ranks:
        return Check()
    what = call.readings[ranks[0]].touched[0]
    return Check(OUTSIDE, message=f"{what} changed on {name_ranks(ranks)}; should not", ranks=ranks)


def _check_untouched(call: Call, pieces: Sequence[Piece]) -> Check:
    weights = check_weights(call)
    if weights.grade == OUTSIDE or not call.expected.leaves_alone:
        return weights
    changed = [piece for piece in pieces if not np.array_equal(piece.before, piece.after)]
    if not changed:
        return Check()
    piece = changed[0]
    at = int(np.argmax(piece.before != piece.after))
    message = (
        f"{piece.param} on {name_ranks(piece.ranks)}, local element {piece.position(at)}: "
        f"{float(piece.before[at])!r} became {float(piece.after[at])!r}; below the threshold it should keep its bits"
    )
    return Check(OUTSIDE, message=message, ranks=tuple(sorted({r for p in changed for r in p.ranks})))
