"""The checks on one step of a recorded job against its reference: `synced` and `parity`."""

from collections.abc import Callable, Sequence

from clipcheck.core.floats import FORMATS
from clipcheck.core.outcome import Comparison
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, Check, CheckName, Verdict
from clipcheck.judge.norms import relative_error
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.reference import TensorComparison

_USUAL = 6
"""Roundings by which two right clips in 16 bits differ in practice."""
_STEADY, _USUAL_IF_STEADY = 0.1, 0.5
"""A clip whose norms spread over less than so many roundings computes in fp32, and only rounds each element."""


def check_synced(pair: StepPair) -> dict[CheckName, Check]:
    """Check the gradients before the clip."""
    return {CheckName.SYNCED: _check_gradients(pair, pair.before, "before the clip")}


def check_parity(pair: StepPair) -> dict[CheckName, Check]:
    """Check the norm, the coefficient, the consumed gradients, and the norm that the clip leaves."""
    if pair.reference.is_clip_wrong or pair.reduces_inside.any():
        return {}
    values = compare_values(pair)
    values.pop(CheckName.LOGGED, None)  # it has a check of its own
    worst = max((value.check for value in values.values() if value.check), key=lambda check: check.severity)
    limit = _check_limit(pair)
    return {CheckName.PARITY: limit if worst.grade != OUTSIDE and limit.grade == OUTSIDE else worst}


CHECKS: list[Callable[[StepPair], dict[CheckName, Check]]] = [check_synced, check_parity]


def judge_pair(pair: StepPair) -> Verdict:
    """Make every check."""
    return Verdict({name: check for make in CHECKS for name, check in make(pair).items()})


def _check_gradients(pair: StepPair, comparison: TensorComparison, when: str) -> Check:
    def describe(number: int) -> str:
        message = f"{when}, the gradient of {pair.params[number].name} differs from {pair.reference.name}'s"
        if comparison.is_wrong[number]:
            message += f", and has {comparison.differences.norm_ratio[number]:.6g} times its norm"
        return message

    return comparison.check(pair.has_gradient, describe)


def _compare_numbers(what: str, values: Sequence[float | None], expected: float, pair: StepPair) -> Comparison:
    error, value = max((relative_error(value, expected), value) for value in values if value is not None)
    grade = BITWISE if error == 0 else BOUNDED if error <= pair.coefficient_bound else OUTSIDE
    message = f"{what} is {value!r}, and in {pair.reference.name} {expected!r}"
    return Comparison(Check(grade, error, pair.coefficient_bound, None, message), values, expected)


def compare_values(pair: StepPair) -> dict[CheckName, Comparison]:
    """Compare the norm, the logged norm, the coefficient and the consumed gradients with the reference's.

    A norm that the job does not show, and the coefficient, come from sums whose last bits depend on the sharding.
    Where the gradients have equal bits, so have those.
    """
    job, reference, values = pair.job, pair.reference, {}
    is_same_before, is_same_after = (
        comparison.differences.is_bitwise[pair.has_gradient].all() for comparison in (pair.before, pair.after)
    )
    if job.norms and reference.norms:
        expected = next(norm for norm in reference.norms if norm is not None)
        values[CheckName.NORM] = _compare_numbers("the norm", job.norms, expected, pair)
        values[CheckName.LOGGED] = _compare_numbers("the logged norm", job.logged, expected, pair)
    else:
        norm = reference.true_norm if is_same_before else job.true_norm
        values[CheckName.NORM] = _compare_numbers("the norm", [norm], reference.true_norm, pair)
    coefficient = reference.coefficient if is_same_before and is_same_after else job.coefficient
    values[CheckName.COEFFICIENT] = _compare_numbers("the coefficient", [coefficient], reference.coefficient, pair)
    values[CheckName.GRADS] = Comparison(_check_gradients(pair, pair.after, "after the clip"))
    return values


def _check_limit(pair: StepPair) -> Check:
    """Compare the norm that the job's clip leaves with the one that the reference's always leaves.

    That is max_norm, whatever the gradients' noise, so it judges a hand-written clip far more tightly than its factor.
    """
    clipped, limit = pair.job.clipped_norm, pair.reference_limit
    if clipped is None or limit is None:
        return Check()
    value = clipped.values[limit.p]
    error, bound = (
        abs(value / limit.value - 1),
        clipped.tolerance + limit.tolerance + min(limit.spread, limit.tolerance),
    )
    message = f"after the clip the norm is {value:.6g}, and in {pair.reference.name} {limit.value:.6g}"
    return Check(OUTSIDE if error > bound else BOUNDED, error, bound, None, message)


def has_unusual_limit(pair: StepPair, dtypes: Sequence[str]) -> bool:
    """Return whether a clip that hides its norm leaves one that is further off than 16 bits usually take it.

    `dtypes` are those of the job's gradients.
    """
    narrow = {*dtypes, *(param.piece.dtype for param in pair.reference.model.params)} & {"bf16", "fp16"}
    if not narrow or pair.job.norms or pair.reference_limit is None:
        return False
    roundoff = max(FORMATS[dtype].roundoff for dtype in narrow)
    usual = _USUAL_IF_STEADY if pair.reference_limit.spread < _STEADY * roundoff else _USUAL
    return (_check_limit(pair).error or 0.0) > usual * roundoff
