"""An error, a hang or a crash: who waits where, where the others went, and what sets those ranks apart."""

import re
from collections.abc import Collection, Mapping

from clipcheck.core.rank_states import CollectiveMismatch, RanksFailed, summarise
from clipcheck.core.records import ALLOWED_RAISE
from clipcheck.core.text import name_ranks
from clipcheck.diagnosis.evidence import Cause

_MISMATCH = ("op.preamble.length <= op.nbytes", "Received data size doesn't match")
_NO_CPU_BACKEND = ("No backend type associated with device type cpu", "Tensors must be CUDA and dense")
_MIXED_DEVICES = "Expected all tensors to be on the same device"
_NOT_DENSE = re.compile(r"Tensors (for P2P )?must be (contiguous|non-overlapping and dense)")


def explain(failure: RanksFailed, traits: Mapping[str, Collection[int]]) -> Cause:
    """`traits` holds phrases such as "with an empty shard", each with the ranks that it is true of."""
    states, sentence = failure.ranks, str(failure)
    sentence = sentence[0].upper() + sentence[1:].rstrip(".") + "."
    if any(sign in state.stack + state.output for state in states for sign in _MISMATCH):
        text = "Ranks passed tensors of different sizes or dtypes to one collective, which makes gloo abort."
        return Cause("mismatched-collective", text)  # which rank notices first is a matter of timing
    if calls := failure.raised(CollectiveMismatch):
        text = f"Ranks disagree on one collective: {calls}. Under NCCL the result is undefined, and may be silent."
        return Cause("mismatched-collective", text)
    if cause := _refused(failure, traits):
        return cause
    raised = [state.rank for state in states if ALLOWED_RAISE in state.output]
    if raised and (waiting := [state for state in states if state.state == "waiting"]):
        return Cause(
            "raises-unevenly", f"Only {name_ranks(raised)} raised on the non-finite norm; {summarise(waiting)}."
        )
    present = {state.state for state in states}
    kind, culprit = next(
        (kind, state)
        for kind, state in (
            ("crash", "died"),
            ("raises", "raised"),
            ("stuck", "running"),
            ("deadlock", "waiting"),
            ("damage", "returned"),
        )
        if state in present
    )
    odd_ones = {state.rank for state in states if state.state == ("returned" if kind == "deadlock" else culprit)}
    sentence += _what_sets_apart(odd_ones, len(states), traits)
    detail = next(state.detail for state in states if state.state == culprit)
    if kind == "raises":
        detail = " ".join(re.sub(r"\d[\d.e+-]*|\[.*?\]|\(.*?\)", "", detail).split()[:9])
    return Cause(kind, sentence, detail)


def _refused(failure: RanksFailed, traits: Mapping[str, Collection[int]]) -> Cause | None:
    """A GPU or NCCL refused a tensor that the CPU and gloo would take."""
    for state in (state for state in failure.ranks if state.state == "raised"):
        if any(sign in state.detail for sign in _NO_CPU_BACKEND):
            kind, what = "wrong-device", "A CPU tensor is passed to a collective on an NCCL group"
        elif _MIXED_DEVICES in state.detail:
            kind, what = "wrong-device", "One operation mixes CPU and GPU tensors"
        elif _NOT_DENSE.search(state.detail):
            kind, what = "non-contiguous-collective", "A tensor that is not contiguous is passed to an NCCL collective"
        else:
            continue
        alike = {other.rank for other in failure.ranks if other.detail == state.detail}
        apart = _what_sets_apart(alike, len(failure.ranks), traits)
        return Cause(kind, f"{what}: {str(failure).rstrip('.')}.{apart}", what)
    return None


def _what_sets_apart(odd_ones: set[int], size: int, traits: Mapping[str, Collection[int]]) -> str:
    for trait, ranks in traits.items():
        if 0 < len(odd_ones) < size and odd_ones == set(ranks):
            return f" Only {name_ranks(odd_ones)} came {trait}."
    return ""
