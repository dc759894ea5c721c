"""The figures by which a report compares any two jobs that have the same reference."""

import math

import numpy as np

from clipcheck.core.outcome import WholeFigures
from clipcheck.core.results import GradientRecord
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName, Verdict
from clipcheck.recording.judging.bounds import Graded
from clipcheck.recording.judging.pairs import Pair
from clipcheck.recording.judging.snapshots import Wholes


def whole_figures(pair: Pair, alone: Verdict) -> WholeFigures:
    """Return a record of every gradient before the clip, and as the optimizers consumed it.

    The figures are those of the first copy. The step's own verdict says whether the clip left other copies unlike it.
    """
    are_copies_equal = CheckName.REPLICAS_AGREE not in alone.failed()
    before, after = [], []
    for number in np.flatnonzero(pair.has_gradient).tolist():
        is_apart = number in pair.job.apart
        before.append(_record(pair, pair.before, pair.job.before, number, is_apart, has_one_value=not is_apart))
        is_apart = is_apart or (not are_copies_equal and pair.params[number].name in alone.wrong)
        after.append(_record(pair, pair.after, pair.job.consumed, number, is_apart, are_copies_equal and not is_apart))
    return WholeFigures(before, after)


def _record(
    pair: Pair, graded: Graded, wholes: Wholes, number: int, copies_differ: bool, has_one_value: bool
) -> GradientRecord:
    found = graded.differences
    grade = OUTSIDE if graded.is_wrong[number] else BITWISE if found.is_bitwise[number] and has_one_value else BOUNDED
    has_bits = pair.is_placed[number] and wholes.has_checksum[number] and has_one_value
    # The turn is the distance between the two directions, so it gives the cosine and the sine of their angle.
    ratio, turn = float(found.factor[number]), float(found.turn[number])
    factor, rest = ratio * (1 - turn**2 / 2), abs(ratio) * turn * math.sqrt(max(1 - turn**2 / 4, 0.0))
    return GradientRecord(
        name=pair.params[number].name,
        grade="" if grade is BOUNDED and not pair.is_placed[number] else grade.value,
        digest=f"{int(wholes.checksum[number]):016x}" if has_bits else "",
        factor=factor,
        rest=rest,
        bound=float(graded.bound[number]),
        copies_differ=copies_differ,
    )
