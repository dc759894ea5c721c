"""An error, a hang or a crash: who waits where, where the others went, and what sets those ranks apart."""

import re
from collections.abc import Collection, Mapping

from clipcheck.diagnosis.evidence import Cause
from clipcheck.records import ALLOWED_RAISE
from clipcheck.runners.messages import RanksFailed, name_ranks, summarise

_MISMATCH = ("op.preamble.length <= op.nbytes", "Received data size doesn't match")


def explain(failure: RanksFailed, traits: Mapping[str, Collection[int]]) -> Cause:
    """`traits` holds phrases such as "with an empty shard", each with the ranks that it is true of."""
    states, sentence = failure.ranks, str(failure)
    sentence = sentence[0].upper() + sentence[1:].rstrip(".") + "."
    if any(sign in state.stack + state.output for state in states for sign in _MISMATCH):
        text = "Ranks passed tensors of different sizes or dtypes to one collective, which makes gloo abort."
        return Cause("mismatched-collective", text)  # which rank notices first is a matter of timing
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
    for trait, ranks in traits.items():
        if odd_ones and odd_ones == set(ranks) and len(odd_ones) < len(states):
            sentence += f" Only {name_ranks(odd_ones)} came {trait}."
            break
    detail = next(state.detail for state in states if state.state == culprit)
    if kind == "raises":
        detail = " ".join(re.sub(r"\d[\d.e+-]*|\[.*?\]|\(.*?\)", "", detail).split()[:9])
    return Cause(kind, sentence, detail)
