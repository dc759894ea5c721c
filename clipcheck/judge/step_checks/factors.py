"""The check that a contribution weighs the same in the gradient of every parameter.

That holds on every layout. An expert gets the tokens of several ranks in one contribution, and so must be divided by
the same number as a dense parameter, though it is summed over fewer ranks.
"""

import math
from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.precision import WIDEST
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.verdict import CheckName
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks.findings import StepFinding


def check_factors(step: RecordedStep) -> Iterator[StepFinding]:
    """Check each set of parameters that share another factor than the rest."""
    weighing = step.weighing
    if not step.contributions.were_recorded or math.isnan(weighing.usual_factor):
        return
    if not step.tokens.are_even and not all(one.is_even_but_for(one.is_zero) for one in weighing.weightings):
        return  # what is wrong with the weighting comes first
    if len({passes.loss_scale for passes in step.passes}) > 1:
        return  # and so does a disagreement on an overflow
    is_telling = weighing.factor_rtol < WIDEST
    rtol = weighing.factor_rtol + np.median(weighing.factor_rtol[is_telling])
    ratios = weighing.batch_factors / weighing.usual_factor
    with_all_repeats = weighing.factors * weighing.repeats / weighing.usual_factor
    left = is_telling & (np.abs(ratios - 1) > rtol) & (np.abs(with_all_repeats - 1) > rtol)
    while left.any():
        best = np.flatnonzero(left)[np.argmin(rtol[left])]
        alike = left & (np.abs(ratios / ratios[best] - 1) <= rtol + rtol[best])
        alike[best] = True
        yield _of_other_factor(step, alike, float(ratios[best]), float(rtol[best]))
        left &= ~alike


def _of_other_factor(step: RecordedStep, chosen: np.ndarray, ratio: float, rtol: float) -> StepFinding:
    names, ranks, weighing = step.model.names(chosen), len(step.model.ranks), step.weighing
    if ranks == 1:
        return StepFinding.noting(Note(Noted.SCALED_APART, names=names, numbers=(ratio,)))
    multiple = max(abs(ratio), 1 / abs(ratio))
    is_an_axis = ratio > 0 and ranks % round(multiple) == 0 and math.isclose(multiple, round(multiple), rel_tol=rtol)
    # Ranks that were all given the same samples repeat a dense contribution, and add up an expert's.
    may_be_repeats = (weighing.shared_repeats[chosen] > 1).any() or weighing.repeats[weighing.is_explained].min() > 1
    given = step.contributions
    can_make_up = given.may_rescale(step.precision.half_digits) or given.is_rescaled[chosen].any()
    if not is_an_axis or may_be_repeats or can_make_up or not weighing.sees_the_reduction:
        return StepFinding.not_judged(Reason(Why.OTHER_FACTOR, names=names, numbers=(ratio,)))
    factor = float(round(multiple)) if ratio > 1 else 1 / round(multiple)
    cause = Cause(CauseKind.GRADIENT_FACTOR, names, factor=factor, evidence=ev.OtherWeight())
    message = f"a microbatch counts {factor:.3g} times as much in {names[0]} as in the other parameters"
    return StepFinding.failure(CheckName.COUNTED_ONCE, message, cause)
