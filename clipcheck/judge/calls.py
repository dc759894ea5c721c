"""Judges one call of a clip, or several calls together."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import numpy as np

from clipcheck.core.observation import Observation
from clipcheck.core.verdict import OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge import gradients, norms


def judge_call(call: Observation) -> Verdict:
    """Make every check that applies to one call. Each is judged by itself, because each fails alone in real code."""
    if not math.isfinite(call.expected.norm):
        return Verdict({**norms.check_nonfinite(call), CheckName.UNTOUCHED: gradients.check_weights(call)})
    verdict = gradients.check_gradients(call)
    return dataclasses.replace(verdict, checks={**norms.check_norms(call), **verdict.checks})


def merge(verdicts: Sequence[Verdict], label: str = "", numbers: Sequence[int] = ()) -> tuple[Verdict, int]:
    """Return the worst result of each check over several calls or steps, and the index of the one to show.

    Messages count them from 1, unless they are given `numbers`. Without a label, messages stay as they are.
    """
    shown = next((i for i, verdict in enumerate(verdicts) if verdict.failed()), len(verdicts) - 1)
    checks: dict[CheckName, Check] = {}
    for number, verdict in zip(numbers or itertools.count(1), verdicts, strict=False):
        for name, check in verdict.checks.items():
            held = checks.get(name)
            if held is None or (held.grade != OUTSIDE and check.severity > held.severity):
                prefix = f"{label} {number}: " if label and len(verdicts) > 1 and check.message else ""
                checks[name] = dataclasses.replace(check, message=prefix + check.message)
    return dataclasses.replace(verdicts[shown], checks=checks), shown


def check_repeatable(calls: Sequence[Observation]) -> Check:
    """Check calls of which the first and last had the same input, and those between had another."""
    first, *between, last = calls
    for rank, (one, other) in enumerate(zip(first.readings, last.readings, strict=True)):
        if not norms.same(one.norm, other.norm):
            message = f"the same gradients gave a norm of {one.norm!r}, then {other.norm!r}, on rank {rank}"
            return Check(OUTSIDE, message=message, ranks=(rank,))
    for shard, again in zip(first.clipped, last.clipped, strict=False):
        if not np.array_equal(shard.after, again.after, equal_nan=True):
            message = f"the same gradients were clipped to other bits in {shard.param} on rank {shard.ranks[0]}"
            return Check(OUTSIDE, message=message, ranks=shard.ranks)
    was_right = norms.check_norms(first)[CheckName.NORM].grade != OUTSIDE
    for call in between:
        stale = [r for r, reading in enumerate(call.readings) if reading.norm == first.readings[r].norm]
        if was_right and stale and call.expected.norm != first.expected.norm:
            message = f"new gradients gave the earlier norm, {first.readings[stale[0]].norm!r}, again"
            return Check(OUTSIDE, message=message, ranks=tuple(stale))
    return Check()
