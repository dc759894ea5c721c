"""Joins the ranks' calls of a clip, and presents each to the judge as an `Observation`.

The error that torch's own norm makes on those very gradients is measured, and added to the derived bound. In 16 bits
that bound is the worst case, which grows with the ranks until a fault fits into it. So such a clip is judged by its own
arithmetic. A norm that one miscounting gives to the precision of fp32, in two steps, fails however near it is.
Otherwise it passes within 3 roundings, since even a norm in fp32 may be made of each tensor's in 16 bits. Between that
and the worst case it is not judged. The sum over ranks counts there only if the norm, or its power, is a 16-bit number.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from clipcheck.core import bounds, reference
from clipcheck.core.expected import ClipArguments, Expected, expect_from_norms
from clipcheck.core.floats import FORMATS, coarsest, round_to
from clipcheck.core.observation import Observation, Reading
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.precision import long_sum_multiple
from clipcheck.core.recording_format import NORMS, ClipCall
from clipcheck.core.scalings import ScaledPiece
from clipcheck.core.shards import root
from clipcheck.judge.joining import by_hand
from clipcheck.judge.joining.snapshots import SKETCH_RTOL
from clipcheck.judge.joining.steps import RecordedStep, Rounding

EPSILON = 1e-6
"""Clips differ in the epsilon that they add to the norm, so the coefficient may be off by this much of one."""
_OWN_ROUNDINGS = 16
"""The recorder's own norms are right to this many roundings in fp32."""


@dataclass(eq=False)
class Clipping:
    """The parameters that one step clips by one norm, with the ranks' calls that do so."""

    step: RecordedStep
    members: np.ndarray
    """Whether each parameter is among them."""
    calls: Sequence[ClipCall | None]
    """By rank. They are all None if the clip is written by hand."""
    left_out: Sequence[int] = ()
    """Members that the optimizer consumed, and that no rank gave to the clip."""
    rounding: Rounding = "usual"

    @functools.cached_property
    def rows(self) -> np.ndarray:
        """Its rows of the gradients before the clip."""
        return np.flatnonzero(self.members[self.step.before.param])

    @functools.cached_property
    def first_call(self) -> ClipCall:
        """The call of the first rank that made one."""
        return next((call for call in self.calls if call is not None), ClipCall("", ()))

    def true_norm(self, p: float) -> float:
        """Return the norm of the first replicas."""
        return float(norm_of_powers(self.step.before.param_powers(p)[self.members], p))

    @functools.cached_property
    def p(self) -> float:
        """The type of norm. Where the clip does not say, it is the usual one that comes nearest to the result."""
        given = self.first_call.norm_type
        orders = NORMS if given is None else [given]
        known = [p for p in orders if p in self.step.before.norms and not math.isnan(self.true_norm(p))]
        returned = next((norm for norm in self._returned(2.0) if norm), None)
        near = [p for p in known if returned and math.isclose(returned, self.true_norm(p), rel_tol=0.05)]
        return next(iter([*near, *known]), 2.0)

    @functools.cached_property
    def knows_norm_type(self) -> bool:
        """Whether the powers for the clip's type of norm were recorded on every rank."""
        return self.first_call.norm_type in (None, self.p) or not math.isfinite(self.true_norm(2.0))

    @functools.cached_property
    def norms(self) -> list[float | None]:
        """What each rank returned, with Partial terms joined."""
        return self._returned(self.p) if self.knows_norm_type else [None] * len(self.calls)

    def _returned(self, p: float) -> list[float | None]:
        teams: dict[int, list[float]] = {}
        for call in self.calls:
            if call is not None and call.team is not None and call.norm is not None:
                teams.setdefault(call.team, []).append(call.norm)
        norms: list[float | None] = []
        for call in self.calls:
            if call is None or call.team is None or call.norm is None:
                norms.append(None if call is None else call.norm)
                continue
            terms = np.array(teams[call.team])
            joined = {"norm": reference.norm(terms, p), "sum": terms.sum(), "avg": terms.mean(), "max": terms.max()}
            norms.append(float(joined[call.reduction]) if call.reduction in joined else None)
        return norms

    @functools.cached_property
    def logged(self) -> list[float | None]:
        """What each rank read of its norm as a number. That differs only if the job reads a Partial norm."""
        logged = list(self.norms)
        for number, (rank, call) in enumerate(zip(self.step.model.ranks, self.calls, strict=True)):
            read = rank.logged.get(self.step.number, ())
            if (
                call is not None
                and call.norm is not None
                and any(math.isclose(number_read, call.norm) for number_read in read)
            ):
                logged[number] = call.norm
        return logged

    @property
    def max_norm(self) -> float | None:
        """The limit, if the clip was told one. A job that only measures may go on to scale by hand."""
        max_norm = self.first_call.max_norm
        return max_norm if max_norm is not None and max_norm < math.inf and self.knows_norm_type else None

    @functools.cached_property
    def largest_rows(self) -> np.ndarray:
        """The row of each rank that shows its factor best, or -1."""
        before = self.step.before
        rows = self.rows[~np.isnan(self.step.scaled.factor[self.rows])]
        return self._highest(rows[::-1], before.norm)

    def _highest(self, rows: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return, for each rank, the first of its rows among these that has its highest value, or -1."""
        ranks, values = self.step.before.rank[rows], np.nan_to_num(values[rows], nan=math.inf)
        highest, chosen = np.full(len(self.calls), -math.inf), np.full(len(self.calls), -1)
        np.maximum.at(highest, ranks, values)
        best = np.flatnonzero(values == highest[ranks])[::-1]
        chosen[ranks[best]] = rows[best]
        return chosen

    @property
    def factors(self) -> np.ndarray:
        """The factor that each rank applied, or NaN."""
        return np.append(self.step.scaled.factor, math.nan)[self.largest_rows]

    @property
    def param_norms(self) -> np.ndarray:
        """The norm of each parameter's gradient."""
        return root(self.step.before.param_powers(self.p), self.p)

    @functools.cached_property
    def expected(self) -> Expected:
        """What one device gives. If max_norm is unknown, that is whichever factor the first rank applied."""
        norm, worst = self.true_norm(self.p), self._derived(None)
        expected = worst
        if self.is_16_bits and self.rounding != "worst":
            roundoff = FORMATS[worst.dtype].roundoff
            error = self.wide_bounds.norm + (bounds.USUAL * roundoff if self.rounding == "usual" else 0.0)
            allowed = (
                min(error, worst.bounds.norm),
                min(error + bounds.COEFFICIENT * roundoff, worst.bounds.coefficient),
            )
            expected = dataclasses.replace(worst, bounds=bounds.Bounds(*allowed))
        slack = EPSILON / (norm + EPSILON) if self.max_norm is not None and math.isfinite(norm) else 0.0
        expected = dataclasses.replace(
            expected, bounds=bounds.Bounds(expected.bounds.norm, expected.bounds.coefficient + slack)
        )
        factors = self.factors[np.isfinite(self.factors)]
        if self.max_norm is None and factors.size:
            return dataclasses.replace(expected, coefficient=float(factors[0]))
        return expected

    @functools.cached_property
    def is_16_bits(self) -> bool:
        """Whether any of its gradients is held in 16 bits."""
        return any(self.step.dtypes[number] in ("bf16", "fp16") for number in np.flatnonzero(self.members))

    @functools.cached_property
    def ends_in_32_bits(self) -> bool:
        """Whether it returned a norm that 16 bits do not hold, nor its power. Then the ranks were added in more."""
        if not self.is_16_bits:
            return False
        returned = np.array([call.norm for call in self.calls if call and call.norm and math.isfinite(call.norm)])
        for values in (returned, returned ** (1 if math.isinf(self.p) else self.p)):
            if any(np.allclose(round_to(values, dtype), values, rtol=1e-6, atol=0) for dtype in ("bf16", "fp16")):
                return False
        return True

    @functools.cached_property
    def wide_bounds(self) -> bounds.Bounds:
        """The bounds of a clip that computes its norm in fp32."""
        return self._derived("fp32").bounds

    def _derived(self, dtype: str | None) -> Expected:
        step, norms, summands = self.step, self.param_norms, []
        for number in np.flatnonzero(self.members & step.before.wholes.exists):
            additions = math.ceil(math.log2(max(2, step.model.sizes[number])))
            summands.append(bounds.Summand(dtype or step.dtypes[number], norms[number], additions))
        ranks = 1 if dtype is None and self.ends_in_32_bits else len(self.calls)
        arguments = ClipArguments(self.p, self.max_norm, EPSILON)
        return expect_from_norms(self.true_norm(self.p), summands, arguments, ranks, self._measured_error)

    @functools.cached_property
    def _measured_error(self) -> float:
        """What the bounds must allow for torch's own rounding, and for norms that are not known exactly."""
        before, p = self.step.before, self.p
        column, first = before.powers[:, before.norms.index(p)], self.rows[before.is_first[self.rows]]
        norm = norm_of_powers(column[first], p)
        if not 0 < norm < math.inf:
            return 0.0
        recorder_error = _OWN_ROUNDINGS * FORMATS["fp64" if before.sketches.is_wide else "fp32"].roundoff
        shards = np.bincount(before.param[first])[before.param[first]]
        multiples = long_sum_multiple(shards)
        rounding = float((multiples * before.torch_error[first].astype(float)) @ column[first] / column[first].sum())
        # Where replicas differ, the clip may have taken any of them, or all.
        lowest, highest = column.copy(), column * (1 + before.doubt)
        inexact = np.flatnonzero(self.step.replicas.is_inexact)
        np.minimum.at(lowest, before.first_replica[inexact], column[inexact])
        np.maximum.at(highest, before.first_replica[inexact], column[inexact])
        apart = np.flatnonzero(self.step.replicas.is_apart)
        np.add.at(highest, before.first_replica[apart], column[apart])
        above = norm_of_powers(highest[first], p) / norm
        below = norm / norm_of_powers((lowest / (1 + before.doubt))[first], p)
        return recorder_error + rounding + float(max(above, below) - 1)

    @functools.cached_property
    def deciding_rows(self) -> np.ndarray:
        """Each rank's largest row, and those with its lowest factor, its highest factor and its widest angle."""
        scaled = self.step.scaled
        rows = self.rows[~np.isnan(scaled.factor[self.rows])]
        extremes = [self._highest(rows, values) for values in (-scaled.factor, scaled.factor, scaled.angle)]
        chosen = np.unique([self.largest_rows, *extremes])
        return chosen[chosen >= 0]

    @functools.cached_property
    def deciding_call(self) -> Observation:
        """The call, with only the rows that decide its checks."""
        return self.observation(self.deciding_rows)

    @property
    def estimated(self) -> tuple[str, ...]:
        """The members whose norm is known only from a sketch."""
        return self.step.model.names(self.step.before.wholes.is_estimate & self.members)

    @property
    def shows_norm(self) -> bool:
        """Whether any rank returned a norm."""
        return any(norm is not None for norm in self.norms)

    def observation(self, rows: np.ndarray, params: Sequence[ParamLayout] = ()) -> Observation:
        """Return the call, with what it did to these rows."""
        step, before, scaled = self.step, self.step.before, self.step.scaled
        rows = rows[~np.isnan(scaled.factor[rows])]
        norms = root(before.powers[rows, before.norms.index(self.p)], self.p)
        columns = (
            before.param[rows],
            before.rank[rows],
            before.slot[rows],
            norms,
            scaled.factor[rows],
            scaled.angle[rows],
        )
        names = [param.name for param in step.model.params]
        dtypes, alone = step.dtypes, [(rank,) for rank in range(len(self.calls))]
        pieces = []
        for number, rank, slot, norm, factor, angle in zip(*(column.tolist() for column in columns), strict=True):
            pieces.append(ScaledPiece(names[number], alone[rank], dtypes[number], slot, norm, factor, angle))
        # A rank that shows no norm has none to judge.
        usual = next((norm for norm in self.norms if norm is not None), self.expected.norm)
        readings = []
        for norm, logged in zip(self.norms, self.logged, strict=True):
            readings.append(Reading(usual, usual) if norm is None else Reading(norm, logged))
        return Observation(self.expected, params, [], readings, None, None, [], [], pieces)


def norm_of_powers(powers: np.ndarray, p: float) -> np.floating:
    """Return the p-norm of the whole, given that of each part raised to p."""
    return powers.max(initial=0.0) if math.isinf(p) else powers.sum() ** (1 / p)


def find_clippings(step: RecordedStep) -> list[Clipping]:
    """Return the step's clippings.

    Without a reference to say which parameters may be left out, any may, unless a whole rank or a whole stage is.
    """
    before, count = step.before, len(step.model.params)
    if not step.has_clip or any(update.clips_overlap for updates in step.updates for update in updates):
        return []
    by_rank = [_calls_of(step, rank) for rank in range(len(step.updates))]
    if not any(by_rank):
        masks = (np.isin(np.arange(count), before.param[before.update == index]) for index in np.unique(before.update))
        clippings = [Clipping(step, mask, [None] * len(by_rank)) for mask in masks]
        clippings = [part for clipping in clippings for part in _by_group(clipping)]
        if not step.is_probe:
            return clippings
        return [_as_read(clipping, is_alone=len(clippings) == 1) for clipping in clippings]
    groups = []
    for index in range(max(map(len, by_rank))):
        members = np.zeros(count, bool)
        for calls in by_rank:
            if index < len(calls):
                members[calls[index][1]] = True
        groups.append(Clipping(step, members, [calls[index][0] if index < len(calls) else None for calls in by_rank]))
    if (np.sum([group.members for group in groups], axis=0) > 1).any():  # the ranks' calls do not correspond
        return []
    if len(groups) == 1:
        (group,) = groups
        consumed = step.consumed
        is_beside = np.isin(consumed.update, consumed.update[group.members[consumed.param]]) | ~group.members.any()
        is_left_out = is_beside & ~group.members[consumed.param] & (consumed.norm > 0)
        if step.may_be_unclipped is None:
            is_left_out &= _is_dropped_whole(step, group.members)
        group.left_out = sorted(set(consumed.param[is_left_out].tolist()) - set(step.may_be_unclipped or ()))
        group.members[group.left_out] = True
    return [group for group in groups if group.members.any()]


def _roundoff(clipping: Clipping) -> float:
    return FORMATS[coarsest(clipping.step.dtypes[number] for number in np.flatnonzero(clipping.members))].roundoff


def _has_one_factor(clipping: Clipping) -> bool:
    """Return whether each rank gives all of its gradients the same factor."""
    step = clipping.step
    ratios = step.scaled.factor[clipping.rows] / clipping.factors[step.before.rank[clipping.rows]]
    is_uneven = np.abs(ratios - 1) > 4 * _roundoff(clipping) + SKETCH_RTOL
    return not step.scaled.angle[clipping.rows].any() and not is_uneven.any()


def _by_group(clipping: Clipping) -> list[Clipping]:
    """Return a hand-written clip without what it leaves untouched, or else split by the optimizer's groups.

    That is done only where it gives each part one factor. A clip of each tensor by itself is no such thing.
    """
    step = clipping.step
    if _has_one_factor(clipping):
        return [clipping]
    is_scaled = np.isin(np.arange(len(clipping.members)), step.before.param[np.abs(step.scaled.factor - 1) > 0])
    keys = np.array([id(group) for group in step.groups])
    groups = [clipping.members & (keys == key) for key in dict.fromkeys(keys[clipping.members].tolist())]
    for masks in ([clipping.members & is_scaled], groups):
        parts = [Clipping(step, mask, clipping.calls) for mask in masks]
        if all(part.members.sum() > 1 and _has_one_factor(part) for part in parts):
            return parts
    return [clipping]


def _as_read(clipping: Clipping, is_alone: bool) -> Clipping:
    """Return a hand-written clip with the calls that its numbers show, if they do.

    Where there are several, a number that is not its norm may be that of another.
    """
    step, roundoff = clipping.step, _roundoff(clipping)
    if not _has_one_factor(clipping):
        return clipping
    norms = {p: norm for p in NORMS if math.isfinite(norm := clipping.true_norm(p))}
    scalars = [updates[0].scalars for updates in step.updates]
    calls = by_hand.read_calls(scalars, clipping.factors.tolist(), norms, roundoff)
    if calls is None and (scale := step.loss_scale) != 1:
        scaled_norms = {p: norm * scale for p, norm in norms.items()}
        calls = by_hand.read_calls(scalars, clipping.factors.tolist(), scaled_norms, roundoff)
        calls = calls and [dataclasses.replace(call, loss_scale=scale) for call in calls]
    if calls is None:
        return clipping
    read = Clipping(step, clipping.members, calls)
    rtol = 4 * roundoff + by_hand.SUM_RTOL
    is_true = all(call.norm is None or math.isclose(call.norm, read.true_norm(read.p), rel_tol=rtol) for call in calls)
    return read if is_alone or is_true else clipping


def _is_dropped_whole(step: RecordedStep, members: np.ndarray) -> np.ndarray:
    """Return, for each consumed gradient, whether nothing of its rank, or of its stage on that rank, is clipped."""
    consumed, model = step.consumed, step.model
    owners = consumed.rank
    if len(set(model.axes.stages)) > 1:  # a rank may run several stages, each a model of its own
        rows = zip(owners.tolist(), consumed.piece.tolist(), strict=True)
        parts = [model.ranks[rank].pieces.kind_of(piece).order[0] for rank, piece in rows]
        owners = owners + len(model.ranks) * np.array(parts, int)
    return ~np.isin(owners, owners[members[consumed.param]])


def _calls_of(step: RecordedStep, rank: int) -> list[tuple[ClipCall, np.ndarray]]:
    """Return a rank's calls, each with the numbers of its parameters. Calls that are given one norm count as one."""
    calls: dict[object, tuple[ClipCall, np.ndarray]] = {}
    for call in (call for update in step.updates[rank] for call in update.clips):
        slots = step.model.slots[rank][list(call.pieces)]
        key = (repr(call.norm), call.max_norm) if call.is_given else len(calls)
        first, numbers = calls.get(key, (call, np.zeros(0, int)))
        calls[key] = first, np.append(numbers, step.model.slot_params[slots[slots >= 0]])
    return list(calls.values())
