"""Finds the layer whose backward pass lacks a collective.

Such a layer gives its own weights the right gradients, and its input only this rank's term. So every parameter that
comes before it is wrong, and every one from it on is right.
A norm that is never summed leaves the layers before it right.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import InputNotSummed
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.pairs import StepPair

_SYMPTOMS = (CauseKind.NEVER_SUMMED, CauseKind.UNEXPLAINED, CauseKind.GRADIENT_FACTOR)
_MOST = 0.9


def _forward_order(step: RecordedStep) -> list[int]:
    """Return the parameters that have a gradient. The recorder numbers them as the backward pass reaches them."""
    places: dict[int, tuple[int, int]] = {}
    for rank, log in enumerate(step.model.ranks):
        for contributor in log.contributors.get(step.number, {}).values():
            number = step.model.param_named(rank, contributor.name, contributor.mesh)
            if number is not None and step.before.wholes.norm[number] > step.atol[number]:
                places.setdefault(number, (step.model.axes.stages[rank], -contributor.number))
    return sorted(places, key=places.__getitem__)


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0] or name


def _missing_collective(step: RecordedStep, pair: StepPair | None, unsummed: Sequence[Cause]) -> Cause | None:
    model, order = step.model, _forward_order(step)
    names = {name for cause in unsummed for name in cause.parameters}
    is_copy = np.array([param.is_doubtful and param.name in names for param in model.params])
    is_wrong = is_copy | np.isin(np.arange(len(model.params)), step.replicas.params)
    is_split = step.contributions.elements.max(1) < model.sizes
    is_split |= np.array([len(param.parts) > 1 for param in model.params])
    is_split &= ~is_copy
    is_known = ~is_split
    if pair is not None:
        is_wrong[pair.in_job] |= pair.before.is_wrong
        is_known[pair.in_job] |= pair.is_placed
    last = max((place for place, number in enumerate(order) if is_wrong[number]), default=len(order))
    earlier, later = order[: last + 1], order[last + 1 :]
    if not later or not is_split[later[0]] or not is_known[later].any():
        return None
    wrong = [model.params[number] for number in earlier if is_wrong[number]]
    has_matrix = any(len(param.shape) > 1 for param in wrong)
    if not has_matrix or len({_layer_of(param.name) for param in wrong}) < 2:
        return None
    if len(wrong) <= _MOST * is_known[earlier].sum():
        return None
    right = model.params[later[0]]
    apart = [number for number in earlier if number in step.replicas.params]
    axes = tuple(step.replicas.axes(apart[-1])) if apart else right.placement.split_axes[-1:]
    axes = axes or (unsummed[0].axes if unsummed else ())
    evidence = InputNotSummed(_layer_of(right.name), _layer_of(wrong[-1].name))
    return Cause(
        CauseKind.MISSING_COLLECTIVE, tuple(param.name for param in reversed(wrong)), axes=axes, evidence=evidence
    )


def _as_unsummed_copies(cause: Cause, step: RecordedStep) -> Cause:
    """Plain tensors with equal weights look like shards if their gradients differ.

    A clip that reduces the real shards, and not these, takes them for copies, and so does DDP. Then it is their
    gradients that are wrong.
    """
    shards = [param for param in step.model.params if len(param.parts) > 1]
    doubtful = {param.name for param in shards if param.is_doubtful}
    is_of_doubtful = bool(cause.parameters) and set(cause.parameters) <= doubtful
    is_all_under_ddp = cause.axes == ("ddp",) and len(doubtful) == step.before.wholes.exists.sum()
    if cause.kind is CauseKind.NEVER_REDUCED and is_of_doubtful and (len(doubtful) < len(shards) or is_all_under_ddp):
        return dataclasses.replace(cause, kind=CauseKind.NEVER_SUMMED, factor=None, evidence=None)
    return cause


def with_missing_collective(causes: Sequence[Cause], step: RecordedStep, pair: StepPair | None) -> list[Cause]:
    """Return the causes, with such a layer in the place of its symptoms, if there is one."""
    causes = [_as_unsummed_copies(cause, step) for cause in causes]
    has_symptoms = any(cause.kind in _SYMPTOMS[:2] and cause.parameters for cause in causes)
    if not has_symptoms or not step.contributions.were_recorded:
        return causes
    unsummed = [cause for cause in causes if cause.kind is CauseKind.NEVER_SUMMED]
    if (missing := _missing_collective(step, pair, unsummed)) is None:
        return causes
    return [missing, *(cause for cause in causes if cause.kind not in _SYMPTOMS or not _is_within(cause, missing))]


def _is_within(cause: Cause, missing: Cause) -> bool:
    return bool(cause.parameters) and set(cause.parameters) <= set(missing.parameters)
