"""The checks on what an optimizer did inside its `step`, by what became of the weights."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.verdict import CheckName
from clipcheck.judge.joining.snapshots import SKETCH_RTOL, lengths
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
    moves, gradients = updated.sketch[after].astype(float) - weights.sketch, consumed.sketch[given].astype(float)
    rates = -np.einsum("ij,ij->i", moves, gradients) / np.einsum("ij,ij->i", gradients, gradients)
    is_telling = (after >= 0) & (given >= 0) & (step.model.slot_sizes[weights.slot] > FEW_ELEMENTS)
    is_telling &= _PARALLEL * lengths(moves) > (weights.roundoffs[weights.param] + SKETCH_RTOL) * weights.norm
    is_telling &= lengths(moves + rates[:, None] * gradients) <= _PARALLEL * lengths(moves)
    is_telling &= weights.is_first & ~np.isin(weights.param, step.consumed_replicas.params)
    spreads = {}
    for number in np.unique(weights.param[is_telling]).tolist():
        of_shards = rates[is_telling & (weights.param == number)]
        if len(of_shards) > 1:
            spreads[number] = of_shards.max() / of_shards.min()
    uneven = [number for number, spread in spreads.items() if spread > 1 + 2 * _PARALLEL]
    if len(uneven) > max(len(spreads) / 2, 1):
        spread = max(spreads[number] for number in uneven)
        cause = Cause(CauseKind.NEVER_REDUCED, step.model.names(np.array(uneven)), evidence=ev.ShardsMoveApart(spread))
        yield StepFinding.failure(CheckName.UPDATE, "the shards of a parameter get different factors", cause)
