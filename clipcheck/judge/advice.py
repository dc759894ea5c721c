"""Finds advice, each time by comparing two calls that differ in one thing.

One call proves nothing: nine collectives may be one for each tensor or nine whatever the model, and a long message
may be a gradient or a buffer of fixed size. So advice is given only for a figure that is seen to change.
"""

import itertools
from collections.abc import Sequence

import numpy as np

from clipcheck.core.advice import Advice, AdviceKind, Measurement
from clipcheck.core.floats import FORMATS
from clipcheck.core.observation import Observation, Traffic
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.verdict import OUTSIDE, CheckName
from clipcheck.judge.norms import check_norms
from clipcheck.judge.skipping import Response
from clipcheck.judge.training import JudgedRun

SPLIT_VALUES = {"bf16": (1.203125, 2.546875, 3.15625), "fp16": (1.3134765625, 2.169921875, 3.60546875)}
"""Three elements whose L1 and L2 norms change when the second joins the third rather than the first, wherever a
stage's total is rounded to that dtype. Their own total is far from a tie, so one rounding at the end changes nothing.
"""
SPLIT_NORMS = (1.0, 2.0)
LEAST_SHARE_SENT = 1 / 8
"""This much of the gradients' elements must be sent. Less may be one norm for each block of elements."""
LEAST_ADDED_COLLECTIVES = 2
"""One more may come from a branch that is taken now and then."""


def two_splits(params: Sequence[ParamLayout]) -> list[dict[str, float]]:
    """Return, for two calls, the one non-zero element of three gradients. The second moves to another stage.

    It keeps its place in the order and its placement, so only the split changes. The list is empty if the parameters
    do not allow that.
    """
    for first, here, there, last in itertools.combinations(params, 4):
        if first.stages == here.stages != there.stages == last.stages and here.group == there.group:
            values = SPLIT_VALUES[here.dtype]
            return [dict(zip((first.name, moved.name, last.name), values, strict=True)) for moved in (here, there)]
    return []


def split_dependent_norm(one: Observation, other: Observation) -> Advice | None:
    """Compare the calls of `two_splits`. A norm that is wrong by more than rounding is left to the checks."""
    if any(check_norms(call)[CheckName.NORM].grade == OUTSIDE for call in (one, other)):
        return None
    dtype = one.expected.dtype
    least = one.expected.norm * FORMATS[dtype].roundoff / 8  # far above what fp32 can add
    for rank, (first, second) in enumerate(zip(one.readings, other.readings, strict=True)):
        assert first.norm is not None and second.norm is not None
        if abs(first.norm - second.norm) > least:
            norms = Measurement(first.norm), Measurement(second.norm)
            return Advice(AdviceKind.SPLIT_DEPENDENT_NORM, *norms, rank, dtype)
    return None


def may_gather(call: Observation) -> bool:
    """Return whether some message is longer than a vector with one norm for each of the rank's gradients."""
    return any(max(traffic.sent, default=0) > _tensors(call, rank) for rank, traffic in enumerate(_traffic(call)))


def gathers_gradients(small: Observation, large: Observation) -> Advice | None:
    """Compare calls on the same number of tensors, of different sizes. Partial gradients have to be sent."""
    if any(param.placement.partial_axes for param in large.params):
        return None
    for rank, (few, many) in enumerate(zip(_traffic(small), _traffic(large), strict=True)):
        first = Measurement(sum(few.sent), _elements(small, rank))
        second = Measurement(sum(many.sent), _elements(large, rank))
        if second.value - first.value >= (second.size - first.size) * LEAST_SHARE_SENT > 0:
            return Advice(AdviceKind.GATHERS_GRADIENTS, first, second, rank)
    return None


def may_grow(few: Observation, many: Observation) -> bool:
    """Return whether a call on more tensors made more collectives. The traffic of `few` need not be measured."""
    pairs = zip(few.readings, _traffic(many), strict=True)
    return any(len(traffic.sent) - reading.collectives >= LEAST_ADDED_COLLECTIVES for reading, traffic in pairs)


def collectives_grow(few: Observation, many: Observation) -> Advice | None:
    """Compare calls on the same meshes, placements and dtypes, with different numbers of tensors."""
    for rank, (one, other) in enumerate(zip(_traffic(few), _traffic(many), strict=True)):
        first = Measurement(len(one.sent), _tensors(few, rank))
        second = Measurement(len(other.sent), _tensors(many, rank))
        if second.value - first.value >= LEAST_ADDED_COLLECTIVES:
            return Advice(AdviceKind.COLLECTIVES_GROW, first, second, rank)
    return None


def makes_groups(call: Observation) -> bool:
    """Return whether some rank made a process group."""
    return any(traffic.new_groups for traffic in _traffic(call))


def group_in_each_call(earlier: Observation, later: Observation) -> Advice | None:
    """Compare two calls in a row, of one instance on the same parameters. The first may make groups to keep."""
    for rank, (one, other) in enumerate(zip(_traffic(earlier), _traffic(later), strict=True)):
        if one.new_groups and other.new_groups:
            made = Measurement(one.new_groups), Measurement(other.new_groups)
            return Advice(AdviceKind.GROUP_IN_EACH_CALL, *made, rank)
    return None


def undeclared_policy(trial: JudgedRun) -> list[Advice]:
    """Return advice if a trainer that has not said what it does with non-finite gradients applies them."""
    last = trial.steps[-1]
    if last.response is not Response.APPLY or trial.reference.policies.on_nonfinite or last.verdict.failed():
        return []
    weights = np.concatenate([shard.values for shard in trial.history[last.number].weights])
    spoiled = Measurement(int((~np.isfinite(weights)).sum()), weights.size)
    return [Advice(AdviceKind.NONFINITE_APPLIED, Measurement(0, weights.size), spoiled)]


def _traffic(call: Observation) -> list[Traffic]:
    return [reading.traffic for reading in call.readings]


def _tensors(call: Observation, rank: int) -> int:
    return sum(rank in param.live for param in call.params)


def _elements(call: Observation, rank: int) -> int:
    return sum(int(param.sizes[rank]) for param in call.params)
