"""The checks that ranks which hold the same elements hold the same values."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core.causes import CauseKind
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import OUTSIDE, Check, CheckName
from clipcheck.judge.joining.replicas import compare_replicas
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_gradients(step: RecordedStep) -> Iterator[StepFinding]:
    """Check the gradients before the clip."""
    yield StepFinding.of(CheckName.REPLICAS_AGREE, step.replicas.check("the gradient of {}"))


def check_missing_gradients(step: RecordedStep) -> Iterator[StepFinding]:
    """Check that no replica of a weight lacks a gradient which another has."""
    weights, consumed = step.weights, step.consumed
    lacks = ~weights.is_held_in(consumed) & np.isin(weights.slot, consumed.slot[consumed.norm > 0])
    if lacks.any():
        number = weights.param[lacks][0]
        name, ranks = step.model.params[number].name, tuple(weights.rank[lacks & (weights.param == number)].tolist())
        message = f"{name} has no gradient on {name_ranks(ranks)}, though its other copies have"
        yield StepFinding.of(
            CheckName.REPLICAS_AGREE, Check(OUTSIDE, message=message, ranks=ranks), CauseKind.NEVER_SUMMED
        )


def check_initial_weights(step: RecordedStep) -> Iterator[StepFinding]:
    """Check that the first step starts from weights that differ by no more than one rounding."""
    if step.is_first:
        check = compare_replicas(step.weights, step.precision.roundoff).check("the weight {}")
        yield StepFinding.of(CheckName.REPLICAS_AGREE, check, CauseKind.WEIGHTS_DIFFER)


def check_consumed_gradients(step: RecordedStep) -> Iterator[StepFinding]:
    """Check that gradients which had equal bits before the clip still have."""
    if step.has_clip and not step.replicas.is_inexact.any():
        after = step.consumed_replicas
        check = after.check("after the clip, the gradient of {}", after.is_inexact)
        yield StepFinding.of(CheckName.REPLICAS_AGREE, check, CauseKind.RANK_ROUNDING)
