"""The figures by which a report compares any two jobs that have the same reference."""

import numpy as np

from clipcheck.core.outcome import WholeFigures
from clipcheck.core.results import GradientRecord
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName, Verdict
from clipcheck.judge.joining.snapshots import Wholes
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.reference import TensorComparison


def whole_figures(pair: StepPair, alone: Verdict) -> WholeFigures:
    """Return a record of every gradient before the clip, and as the optimizers consumed it.

    The figures are those of the first replica. The step's own verdict says whether the clip left others unlike it.
    """
    are_replicas_equal = CheckName.REPLICAS_AGREE not in alone.failed()
    before, after = [], []
    for number in np.flatnonzero(pair.has_gradient).tolist():
        is_apart = number in pair.job.apart
        before.append(_record(pair, pair.before, pair.job.before, number, is_apart, has_one_value=not is_apart))
        is_apart = is_apart or (not are_replicas_equal and pair.params[number].name in alone.wrong)
        after.append(
            _record(pair, pair.after, pair.job.consumed, number, is_apart, are_replicas_equal and not is_apart)
        )
    return WholeFigures(before, after)


def _record(
    pair: StepPair, comparison: TensorComparison, wholes: Wholes, number: int, copies_differ: bool, has_one_value: bool
) -> GradientRecord:
    differences = comparison.differences
    grade = (
        OUTSIDE
        if comparison.is_wrong[number]
        else BITWISE
        if differences.is_bitwise[number] and has_one_value
        else BOUNDED
    )
    has_bits = pair.is_placed[number] and wholes.has_checksum[number] and has_one_value
    return GradientRecord(
        name=pair.params[number].name,
        grade="" if grade is BOUNDED and not pair.is_placed[number] else grade.value,
        digest=f"{int(wholes.checksum[number]):016x}" if has_bits else "",
        factor=float(differences.factor[number]),
        rest=float(differences.residual[number]),
        bound=float(comparison.bound[number]),
        copies_differ=copies_differ,
        copies_error=float(pair.job.copies_errors[number]) if number in pair.job.apart else None,
    )
