"""Compares the update of a job's weights with its reference's, once their gradients agree.

Adam and Muon turn the rounding of a small element into a full step, so two right updates can point well apart. Their
lengths are stable, and so is the median over the parameters.
"""

import math
from collections.abc import Iterator

import numpy as np

from clipcheck.core import evidence as ev
from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.floats import FORMATS
from clipcheck.core.precision import WIDEST
from clipcheck.core.recording_format import Group
from clipcheck.core.remarks import Note, Noted, Reason, Why
from clipcheck.core.verdict import BOUNDED, OUTSIDE, Check, CheckName
from clipcheck.judge.joining.sketches import lengths
from clipcheck.judge.joining.snapshots import SKETCH_RTOL
from clipcheck.judge.pairs import StepPair
from clipcheck.judge.reference import FEW_ELEMENTS
from clipcheck.judge.step_checks.findings import StepFinding

_FINEST, _COARSEST = 0.02, WIDEST / 2
"""Rounding the weights is taken to move an update by at least the first share. Past the second, it does not show."""
_RATE = "lr"


def _groups(pair: StepPair, number: int) -> tuple[Group, Group]:
    return pair.job.groups[pair.in_job[number]], pair.reference.groups[pair.in_reference[number]]


def _settings_that_differ(pair: StepPair, numbers: np.ndarray) -> tuple[str, ...]:
    """An optimizer that lacks `betas` or `momentum` is of another kind. Any other setting may just be left out."""
    differ: dict[str, None] = {}
    for number in numbers.tolist():
        ours, theirs = (group.settings for group in _groups(pair, number))
        for key in sorted((ours.keys() & theirs.keys()) | {"betas[0]", "momentum"}):
            if key != _RATE and not math.isclose(ours.get(key, 0.0), theirs.get(key, 0.0), rel_tol=1e-6):
                differ[key.partition("[")[0]] = None
    return tuple(differ)


def _rates(pair: StepPair) -> tuple[np.ndarray, np.ndarray]:
    ours = [pair.job.groups[number].settings.get(_RATE, math.nan) for number in pair.in_job]
    return np.array(ours), np.array(
        [pair.reference.groups[number].settings.get(_RATE, math.nan) for number in pair.in_reference]
    )


def check_update(pair: StepPair) -> Iterator[StepFinding]:
    """Check that the weights move as the reference's do, but for the learning rate, which is stated."""
    job, reference = pair.job, pair.reference
    is_fused = job.is_fused[pair.in_job] | reference.is_fused[pair.in_reference]
    is_shown = (pair.is_telling | is_fused) & pair.is_placed & (pair.sizes > FEW_ELEMENTS)
    is_shown &= job.updated.exists[pair.in_job] & reference.updated.exists[pair.in_reference]
    if other := _settings_that_differ(pair, np.flatnonzero(is_shown)):
        yield StepFinding.noting(Note(Noted.OTHER_OPTIMIZER, names=other, job=reference.name))
        return
    ours, theirs = _rates(pair)
    has_other_rate = is_shown & ~np.isclose(ours, theirs, rtol=1e-6, atol=0) & np.isfinite(ours + theirs)
    if has_other_rate.any():
        first = int(np.argmax(has_other_rate))
        yield StepFinding.noting(Note(Noted.OTHER_RATE, numbers=(ours[first], theirs[first]), job=reference.name))
    rate_ratio = np.where(has_other_rate, ours / theirs, 1.0)
    moves = (job.updated.sketch - job.weights.sketch)[pair.in_job] / rate_ratio[:, None]
    expected = (reference.updated.sketch - reference.weights.sketch)[pair.in_reference]

    roundoffs = np.maximum(job.weight_roundoffs[pair.in_job], reference.weight_roundoffs[pair.in_reference])
    rounding = (roundoffs + SKETCH_RTOL) * reference.weights.norm[pair.in_reference] / np.minimum(rate_ratio, 1)
    is_shown &= np.isfinite(moves).all(1) & (_COARSEST * lengths(expected) > rounding)
    if (is_fused & ~is_shown).any():
        yield StepFinding.not_judged(Reason(Why.UPDATE_TOO_SMALL, names=pair.names(is_fused & ~is_shown)))
    if not is_shown.any():
        return
    moves, expected = moves[is_shown], expected[is_shown]
    blur = np.maximum(rounding[is_shown] / lengths(expected), _FINEST)
    finding = _compare(pair, is_shown, moves, expected, blur)
    group, their_group = _groups(pair, int(np.argmax(is_shown)))
    ratio = ratio_of_counts(group, their_group)
    if finding.cause and ratio and _compare(pair, is_shown, moves / ratio, expected, blur).cause is None:
        evidence = ev.OtherCount(job.number, group.count, their_group.count, has_reference=True)
        finding = finding._replace(cause=Cause(CauseKind.STEP_COUNT, factor=ratio, evidence=evidence))
    yield finding


def ratio_of_counts(ours: Group, theirs: Group) -> float | None:
    """Return what Adam's bias correction makes of one group's update beside another's, if their counts differ."""
    if not {"betas[0]", "betas[1]"} <= ours.settings.keys() or not min(ours.count, theirs.count):
        return None
    first, second = ours.settings["betas[0]"], ours.settings["betas[1]"]
    corrections = [math.sqrt(1 - second**group.count) / (1 - first**group.count) for group in (ours, theirs)]
    return None if ours.count == theirs.count else corrections[0] / corrections[1]


def _compare(
    pair: StepPair, is_shown: np.ndarray, moves: np.ndarray, expected: np.ndarray, blur: np.ndarray
) -> StepFinding:
    ratios = lengths(moves) / lengths(expected)
    angles = np.nan_to_num(lengths(moves / ratios[:, None] - expected) / lengths(expected))
    factor, angle = float(np.median(ratios)), float(np.median(angles))
    # A sketch shows the ratio of two lengths to within a small share of their angle.
    bounds = angles / 2 + 2 * blur + pair.rtol[is_shown] + pair.coefficient_bound
    is_off = np.abs(ratios - 1) > bounds
    names = np.array(pair.names(is_shown))
    if is_off.mean() > 0.5 and abs(factor - 1) > np.median(bounds):
        cause = Cause(CauseKind.UPDATE_FACTOR, factor=factor, evidence=ev.OtherUpdate(angle <= WIDEST))
    elif (is_scaled := is_off & (angles < WIDEST / 2) & (np.abs(ratios - 1) > WIDEST)).any():
        factor = float(np.median(ratios[is_scaled]))
        cause = Cause(
            CauseKind.UPDATE_FACTOR, tuple(names[is_scaled].tolist()), factor=factor, evidence=ev.OtherUpdate(True)
        )
    elif angle > 2 * WIDEST and pair.precision.roundoff <= FORMATS["fp32"].roundoff and pair.job.reduced_inside.any():
        cause = Cause(CauseKind.UPDATE_FACTOR, factor=factor, evidence=ev.OtherUpdate(False))
    else:
        return StepFinding.of(CheckName.UPDATE, Check(BOUNDED, abs(factor - 1), float(np.median(bounds))))
    message = f"the update has {factor:.3g} times the length of {pair.reference.name}'s"
    check = Check(OUTSIDE, abs(factor - 1), float(np.median(bounds)), message=message)
    return StepFinding.of(CheckName.UPDATE, check)._replace(cause=cause)
