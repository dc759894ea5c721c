"""Explains an error, a hang or a crash: who waits where, where the others went, and what sets those ranks apart."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Literal

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Endings, LeftWaiting, Mismatch, Refused, Trait
from clipcheck.core.observation import ALLOWED_RAISE
from clipcheck.core.param_layout import ParamLayout
from clipcheck.core.rank_states import CollectiveMismatch, RanksFailed, RankState

_GLOO_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|Received data size doesn't match")
_REFUSALS: dict[Literal["cpu-tensor", "mixed-devices", "not-contiguous"], re.Pattern[str]] = {
    "cpu-tensor": re.compile("No backend type associated with device type cpu|Tensors must be CUDA and dense"),
    "mixed-devices": re.compile("Expected all tensors to be on the same device|scalar tensor (is )?expected to be on"),
    "not-contiguous": re.compile("Tensors (for P2P )?must be (contiguous|non-overlapping and dense)"),
}
_GRAVEST_FIRST = {
    "died": CauseKind.CRASH,
    "raised": CauseKind.RAISES,
    "running": CauseKind.STUCK,
    "waiting": CauseKind.DEADLOCK,
    "returned": CauseKind.DAMAGE,
}


def diagnose_failure(failure: RanksFailed, params: Sequence[ParamLayout]) -> list[Cause]:
    """Return the cause of an error, a hang or a crash. `params`, which may be empty, shows what sets ranks apart."""
    return [_mismatch(failure) or _refused(failure, params) or _left_waiting(failure) or _ending(failure, params)]


def set_order(symptom: Cause | None) -> Cause:
    """Return the cause of a failure that ranks which are alike do not have.

    `symptom` is the cause of an error or a hang, or None for a wrong value.
    """
    return Cause(CauseKind.SET_ORDER, exception=symptom.exception if symptom else "", related=symptom)


def _mismatch(failure: RanksFailed) -> Cause | None:
    """No rank is named, because which one notices first is a matter of timing."""
    if any(_GLOO_MISMATCH.search(state.stack + state.output) for state in failure.ranks):
        return Cause(CauseKind.MISMATCHED_COLLECTIVE)
    if calls := failure.raised(CollectiveMismatch):
        return Cause(CauseKind.MISMATCHED_COLLECTIVE, evidence=Mismatch(calls))
    return None


def _refused(failure: RanksFailed, params: Sequence[ParamLayout]) -> Cause | None:
    for state in failure.ranks:
        for what, pattern in _REFUSALS.items():
            if pattern.search(state.message):
                kind = CauseKind.NON_CONTIGUOUS_COLLECTIVE if what == "not-contiguous" else CauseKind.WRONG_DEVICE
                ranks = tuple(sorted(other.rank for other in failure.ranks if other.message == state.message))
                trait = _trait(ranks, len(failure.ranks), params)
                evidence = Refused(what, str(failure), trait, _has_survivors(failure))
                return Cause(kind, exception=state.exception, ranks=ranks, evidence=evidence)
    return None


def _left_waiting(failure: RanksFailed) -> Cause | None:
    raised = tuple(state.rank for state in failure.ranks if ALLOWED_RAISE in state.output)
    waiting = tuple(_brief(state) for state in failure.ranks if state.state == "waiting")
    if raised and waiting:
        return Cause(CauseKind.RAISES_UNEVENLY, ranks=raised, evidence=LeftWaiting(waiting))
    return None


def _ending(failure: RanksFailed, params: Sequence[ParamLayout]) -> Cause:
    culprit = next(state for name in _GRAVEST_FIRST for state in failure.ranks if state.state == name)
    kind = _GRAVEST_FIRST[culprit.state]
    # In a deadlock, the ranks at fault are those that left without joining the collective.
    at_fault = "returned" if kind is CauseKind.DEADLOCK else culprit.state
    ranks = tuple(sorted(state.rank for state in failure.ranks if state.state == at_fault))
    trait = _trait(ranks, len(failure.ranks), params)
    evidence = Endings(str(failure), _brief(culprit), trait, _has_survivors(failure))
    return Cause(kind, exception=culprit.exception, ranks=ranks, evidence=evidence)


def _has_survivors(failure: RanksFailed) -> bool:
    """A rank that is still running does not count, since it may only be slower to raise."""
    return any(state.state in ("returned", "waiting") for state in failure.ranks)


def _brief(state: RankState) -> RankState:
    return dataclasses.replace(state, stack="", output="")


def _trait(ranks: Sequence[int], size: int, params: Sequence[ParamLayout]) -> Trait | None:
    """Return what is true of these ranks and of no others, if they are not all."""
    if not params or not 0 < len(ranks) < size:
        return None
    traits = {
        Trait.NO_GRADIENTS: set(range(size)).difference(*(param.live for param in params)),
        Trait.EMPTY_SHARD: {rank for param in params for rank in param.live if not param.parts[rank].size},
        Trait.MISSING_GRADIENT: {rank for param in params for rank in param.parts if rank not in param.live},
    }
    return next((trait for trait, holders in traits.items() if holders == set(ranks)), None)
