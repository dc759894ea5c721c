"""Judges a training step whose gradients are not finite, and the loss scale that follows each step."""

import enum
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.observation import Observation
from clipcheck.core.shards import Shard
from clipcheck.core.text import by_value, name_ranks
from clipcheck.core.training import ObservedStep, ReferenceRun
from clipcheck.core.verdict import OUTSIDE, Check
from clipcheck.judge.norms import compare


class Response(enum.StrEnum):
    """What ranks did with non-finite gradients. The first three are the values of `Trainer.on_nonfinite`."""

    SKIP = "skip"
    APPLY = "apply"
    RAISE = "raise"
    PARTLY = "partly"
    """Only some ranks raised, or only some copies of a weight became non-finite."""
    FINITE_UPDATE = "finite-update"


_DEEDS = {
    Response.SKIP: "it skips the step",
    Response.APPLY: "weights become non-finite",
    Response.RAISE: "every rank raises",
    Response.PARTLY: "the ranks do not all do the same",
    Response.FINITE_UPDATE: "weights move by finite amounts",
}


def previous_weights(run: ReferenceRun, history: Sequence[ObservedStep], number: int) -> list[np.ndarray]:
    """Return the values that each shard of a step's weights had when the step began."""
    earlier = {(shard.param, shard.ranks): shard.values for shard in history[number - 1].weights} if number else {}
    return [
        earlier[shard.param, shard.ranks] if number else shard.within(run.initial[shard.param]).ravel()
        for shard in history[number].weights
    ]


def ranks_that_moved(weights: Sequence[Shard], previous: Sequence[np.ndarray]) -> tuple[int, ...]:
    """Return the ranks on which a step changed any weight."""
    moved = (shard for shard, was in zip(weights, previous, strict=True) if not np.array_equal(shard.values, was))
    return tuple(sorted({rank for shard in moved for rank in shard.ranks}))


def response(seen: ObservedStep, previous: Sequence[np.ndarray]) -> Response:
    """Return what the ranks did in a step, given the weights that it began with."""
    raised = [bool(capture.reading.raised) for capture in seen.captures]
    if any(raised):
        return Response.RAISE if all(raised) else Response.PARTLY
    moved = ranks_that_moved(seen.weights, previous)
    if not moved:
        return Response.SKIP
    is_finite: dict[object, set[bool]] = {}
    for shard in seen.weights:
        is_finite.setdefault((shard.param, shard.part.box), set()).add(bool(np.isfinite(shard.values).all()))
    if any(len(copies) > 1 for copies in is_finite.values()):
        return Response.PARTLY
    if {False} in is_finite.values():
        return Response.APPLY
    return Response.FINITE_UPDATE if len(moved) == len(seen.captures) else Response.PARTLY


def check_response(run: ReferenceRun, call: Observation, did: Response, moved: tuple[int, ...]) -> Check:
    """Check a non-finite step. Under a loss scale it must be skipped. Otherwise the trainer's policy holds."""
    what = "a NaN" if math.isnan(call.expected.norm) else "an infinity"
    policy = Response.SKIP if run.initial_loss_scale else run.policies.on_nonfinite
    norms = [reading.norm for reading in call.readings]
    finite = tuple(rank for rank, norm in enumerate(norms) if norm is not None and math.isfinite(norm))
    # What a trainer returns for a step that it skips is its own affair, as long as it does skip.
    if finite and did is not Response.SKIP and not run.initial_loss_scale:
        message = f"the gradients hold {what}, but the norm is {by_value(norms, finite)}"
        return Check(OUTSIDE, message=message, ranks=finite)
    if did == policy or (policy is None and did in (Response.SKIP, Response.APPLY, Response.RAISE)):
        return Check()
    message = f"the gradients hold {what}, and {_DEEDS[did]}"
    if did is Response.PARTLY and moved:
        message += f": weights change on {name_ranks(moved)}"
    if run.initial_loss_scale:
        message += "; under a loss scale, all must skip the step"
    elif policy is not None:
        message += f"; it declares on_nonfinite = {policy!r}"
    return Check(OUTSIDE, message=message, ranks=moved)


def check_loss_scale(run: ReferenceRun, history: Sequence[ObservedStep], number: int) -> Check:
    """Check the scale that follows a step against GradScaler's schedule, or against what any schedule keeps to."""
    scales = [scale or math.nan for scale in history[number].loss_scales]
    expected = run.exact[number].loss_scale
    assert expected is not None and run.initial_loss_scale is not None
    if run.policies.loss_scale_schedule == "grad-scaler":
        return compare(scales, expected, 0.0, "fp64")
    earlier = (history[number - 1].loss_scales[0] if number else None) or run.initial_loss_scale
    overflowed = not run.exact[number].gradients
    if len(set(scales)) > 1 or not 0 < scales[0] < math.inf:
        should = "be the same positive number on all"
    elif overflowed and scales[0] > earlier:
        should = f"not rise from {earlier!r} on an overflow"
    elif not overflowed and scales[0] < earlier:
        should = f"not fall from {earlier!r} without an overflow"
    else:
        return Check()
    return Check(OUTSIDE, message=f"got {by_value(scales)}; should {should}", ranks=tuple(range(len(scales))))
