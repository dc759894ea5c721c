"""The judge: pure functions from what the ranks saw to a verdict. No torch, and no process group."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.records import OUTSIDE, Call, Check, Verdict
from clipcheck.judge import gradients, norms


def judge_call(call: Call) -> Verdict:
    """Each check is judged by itself, because each fails alone in real code."""
    if not math.isfinite(call.expected.norm):
        return Verdict({**norms.check_nonfinite(call), "untouched": gradients.check_weights(call)})
    verdict = gradients.check_gradients(call)
    return dataclasses.replace(verdict, checks={**norms.check_norms(call), **verdict.checks})


def merge(verdicts: Sequence[Verdict], label: str) -> tuple[Verdict, int]:
    """The worst result of each check over several calls or steps, and which of them to show."""
    shown = next((i for i, verdict in enumerate(verdicts) if verdict.failed()), len(verdicts) - 1)
    checks: dict[str, Check] = {}
    for number, verdict in enumerate(verdicts, 1):
        for name, check in verdict.checks.items():
            held = checks.get(name)
            if held is None or (held.grade != OUTSIDE and check.severity > held.severity):
                prefix = f"{label} {number}: " if len(verdicts) > 1 and check.message else ""
                checks[name] = dataclasses.replace(check, message=prefix + check.message)
    return dataclasses.replace(verdicts[shown], checks=checks), shown


def check_repeatable(calls: Sequence[Call]) -> Check:
    """The first and last calls had the same input, and those between had another."""
    first, *between, last = calls
    for rank, (one, other) in enumerate(zip(first.readings, last.readings, strict=True)):
        if not norms.same(one.norm, other.norm):
            message = f"the same gradients gave a norm of {one.norm!r}, then {other.norm!r}, on rank {rank}"
            return Check(OUTSIDE, message=message, ranks=(rank,))
    for piece, again in zip(first.pieces, last.pieces, strict=False):
        if not np.array_equal(piece.after, again.after, equal_nan=True):
            message = f"the same gradients were clipped to other bits in {piece.param} on rank {piece.ranks[0]}"
            return Check(OUTSIDE, message=message, ranks=piece.ranks)
    was_right = norms.check_norms(first)["norm"].grade != OUTSIDE
    for call in between:
        stale = [r for r, reading in enumerate(call.readings) if reading.norm == first.readings[r].norm]
        if was_right and stale and call.expected.norm != first.expected.norm:
            message = f"new gradients gave the earlier norm, {first.readings[stale[0]].norm!r}, again"
            return Check(OUTSIDE, message=message, ranks=tuple(stale))
    return Check()
