"""The checks on what an optimizer did inside its `step`, by what became of the weights."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.verdict import CheckName
from clipcheck.judge.joining.sketches import dot_products, in_chunks, lengths
from clipcheck.judge.joining.snapshots import SKETCH_RTOL
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.reference import FEW_ELEMENTS
from clipcheck.judge.step_checks.findings import StepFinding

_PARALLEL = 0.02
"""Up to this angle, an update is a multiple of its gradient, as that of SGD is."""


def check_reduction_inside(step: RecordedStep) -> Iterator[StepFinding]:
    """Replicas that end equal from unequal gradients may also just have been overwritten with one rank's."""
    inside = step.reduced_inside
    if not inside.any():
        return
    consumed = step.consumed
    rows = np.flatnonzero(inside[consumed.param])
    held = np.bincount(consumed.rank[rows], step.model.slot_sizes[consumed.slot[rows]], len(step.updates))
    if (step.exchanged >= held).all():
        yield StepFinding.noting(Note(Noted.REDUCES_INSIDE))
    else:
        yield StepFinding.not_judged(Reason(Why.REDUCTION_UNSEEN, names=step.model.names(inside)))


def check_shards_move_alike(step: RecordedStep) -> Iterator[StepFinding]:
    """Where each shard moves by a multiple of its gradient, those of one parameter must have the same multiple."""
    weights, updated, consumed = step.weights, step.updated, step.consumed
    if len(step.updates) < 2 or not len(updated) or not len(consumed):
        return
    after, given = weights.rows_in(updated), weights.rows_in(consumed)
    is_telling = (after >= 0) & (given >= 0) & (step.model.slot_sizes[weights.slot] > FEW_ELEMENTS)
    is_telling &= weights.is_first & ~np.isin(weights.param, step.consumed_replicas.params)
    is_telling &= np.bincount(weights.param, is_telling)[weights.param] > 1
    rates: dict[int, list[float]] = {}
    for rows in in_chunks(np.flatnonzero(is_telling)):
        moves, gradients = updated.sketches[after[rows]] - weights.sketches[rows], consumed.sketches[given[rows]]
        multiples = -dot_products(moves, gradients) / dot_products(gradients, gradients)
        allowed = _PARALLEL * lengths(moves)
        is_clear = allowed > (weights.roundoffs[weights.param[rows]] + SKETCH_RTOL) * weights.norm[rows]
        is_clear &= lengths(moves + multiples[:, None] * gradients) <= allowed
        for number, rate in zip(weights.param[rows[is_clear]].tolist(), multiples[is_clear].tolist(), strict=True):
            rates.setdefault(number, []).append(rate)
    spreads = {number: max(rates[number]) / min(rates[number]) for number in sorted(rates) if len(rates[number]) > 1}
    uneven = [number for number, spread in spreads.items() if spread > 1 + 2 * _PARALLEL]
    if len(uneven) > max(len(spreads) / 2, 1):
        spread = max(spreads[number] for number in uneven)
        cause = Cause(CauseKind.NEVER_REDUCED, step.model.names(np.array(uneven)), evidence=ev.ShardsMoveApart(spread))
        yield StepFinding.failure(CheckName.UPDATE, "the shards of a parameter get different factors", cause)
