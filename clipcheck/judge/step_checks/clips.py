"""The checks on each clip of a recorded step: its norm, and the factors that it applied."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from clipcheck.core.observation import Observation
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge import gradients, norms
from clipcheck.judge.joining.clippings import Clipping, find_clippings
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_clips(step: RecordedStep) -> Iterator[StepFinding]:
    """Judge each clip. What fails only by more than the usual rounding in 16 bits is judged again, by the worst."""
    if step.is_summed_after_the_clip:
        return
    for clipping in filter(_is_a_norm_clip, find_clippings(step)):
        if clipping.is_16_bits and step.rounding != clipping.rounding:
            clipping = dataclasses.replace(clipping, rounding=step.rounding)
        verdict = judge_clipping(clipping)
        if verdict.failed() and clipping.is_16_bits and clipping.rounding == "usual":
            at_worst = dataclasses.replace(clipping, rounding="worst")
            if not (lenient := judge_clipping(at_worst)).failed():
                clipping, verdict = at_worst, lenient
        yield StepFinding(verdict, clipping=clipping)


def _is_a_norm_clip(clipping: Clipping) -> bool:
    """Return False for code that was told no max_norm, and does not give all of a rank's gradients one factor."""
    if clipping.max_norm is not None or not math.isfinite(clipping.expected.norm):
        return True
    step, rows = clipping.step, clipping.deciding_rows
    ratios = step.scaled.factor[rows] / clipping.factors[step.before.rank[rows]]
    slack = 2 * clipping.expected.bounds.element(clipping.expected.dtype)
    return not step.scaled.angle[rows].any() and not (np.abs(ratios - 1) > slack).any()


def judge_clipping(clipping: Clipping, call: Observation | None = None) -> Verdict:
    """Make the checks that a recording can decide. By default, only the rows that decide them are observed."""
    call = call or clipping.deciding_call
    if not math.isfinite(call.expected.norm):
        return Verdict(
            {CheckName.NONFINITE: norms.check_nonfinite(call)[CheckName.NONFINITE]} if clipping.shows_norm else {}
        )
    checks = norms.check_norms(call) if clipping.shows_norm else {}
    if checks and clipping.step.replicas.is_inexact.any() and checks[CheckName.NORM].grade != OUTSIDE:
        checks[CheckName.RANKS_AGREE] = Check(BOUNDED if checks[CheckName.RANKS_AGREE].grade == OUTSIDE else BITWISE)
    if not call.scaled:
        return Verdict(checks)
    verdict = gradients.check_gradients(call)
    has_right_bits = call.expected.coefficient == 1 and clipping.step.scaled.is_untouched[clipping.rows].all()
    for name, check in verdict.checks.items():
        checks[name] = dataclasses.replace(check, grade=BITWISE) if has_right_bits else check
    return dataclasses.replace(verdict, checks=checks)
