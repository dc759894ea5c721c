"""Decides whether two runs had the same model, weights and data. Without that, a difference accuses nobody."""

from collections.abc import Iterator

import numpy as np

from clipcheck.core.precision import MEASURED_MULTIPLE, WIDEST
from clipcheck.core.remarks import Reason, Why
from clipcheck.judge.joining.snapshots import SKETCH_RTOL
from clipcheck.judge.outlines import StepOutline
from clipcheck.judge.pairs import Sensitivity, StepPair

_MOST_SLACK = 0.1


def other_model(pair: StepPair) -> Reason | None:
    """Return a reason if one run trains a parameter that the other does not have."""
    job, reference = pair.job, pair.reference
    if not pair.params:
        return Reason(Why.NOTHING_MATCHED, job=reference.name)
    extra = job.model.names(np.setdiff1d(np.flatnonzero(job.before.exists), pair.in_job))
    lacking = reference.model.names(np.setdiff1d(np.flatnonzero(reference.before.exists), pair.in_reference))
    if lacking:
        why = Why.OTHER_PARAMETERS if extra else Why.LACKS_PARAMETERS
        return Reason(why, job=reference.name, names=lacking, other_names=extra)
    if extra:
        return Reason(Why.EXTRA_PARAMETERS, job=reference.name, names=extra)
    sizes = reference.model.sizes[pair.in_reference]
    for number in np.flatnonzero((pair.sizes != sizes) & pair.has_gradient):
        numbers = (pair.sizes[number], sizes[number])
        return Reason(Why.OTHER_SIZE, job=reference.name, names=(pair.params[number].name,), numbers=numbers)
    return None


def other_weights(pair: StepPair) -> Reason | None:
    """Return a reason if the runs start from weights that differ by more than one rounding."""
    differs = pair.has_weights & (pair.weights.error > 2 * pair.precision.roundoff + SKETCH_RTOL)
    if not differs.any():
        return None
    why, recording = (
        Why.OTHER_WEIGHTS if pair.is_placed[differs].all() else Why.OTHER_PLAIN_SHARDS,
        pair.reference.model.recording,
    )
    return Reason(why, job=recording.name, names=pair.names(differs), path=str(recording.folder))


def drift(pair: StepPair) -> Reason | None:
    """Return how the weights differ, if by now that could hide a fault, or send a token to another expert."""
    has_routing = any(passes.has_routing for passes in pair.job.passes)
    if pair.drift_slack <= (min(pair.precision.half_digits, _MOST_SLACK) if has_routing else _MOST_SLACK):
        return None
    furthest = int(np.argmax(pair.drifts))
    return Reason(Why.DRIFTED, names=(pair.params[furthest].name,), numbers=(pair.drifts[furthest],))


def _rows(outline: StepOutline) -> set[int]:
    return {row for passes in outline.passes for row in passes.rows}


def _bag(outline: StepOutline) -> int:
    """Return a hash of all the tokens. Ranks that split the sequence hold parts of rows, but the same tokens."""
    return sum({bag for passes in outline.passes for bag in passes.bags}) % 2**48


def _differ_only_in_padding(job: StepOutline, reference: StepOutline) -> bool:
    """Return whether each row of ids has its like in the other run, once a run of one id is gone from an end."""
    covers_all = all(len(passes.trimmed_rows) == len(passes.rows) for passes in (*job.passes, *reference.passes))
    return covers_all and _has_a_like_in(job, reference) and _has_a_like_in(reference, job)


def _has_a_like_in(one: StepOutline, other: StepOutline) -> bool:
    """Return whether each row of one run has its like in the other.

    Two short rows that agree once each has lost one id may be two samples, so only one of them may lose it.
    """
    forms = {form for passes in other.passes for row in passes.trimmed_rows for form in row}
    all_forms = forms | {form for passes in other.passes for _, form in passes.short_rows}
    for passes in one.passes:
        matched = {row for row, form in passes.short_rows if form in forms}
        if any(row[0] not in matched and all_forms.isdisjoint(row) for row in passes.trimmed_rows):
            return False
    return True


def shows_data(pair: StepPair) -> bool:
    """Return whether the inputs of both runs were seen."""
    return bool(_rows(pair.job) and _rows(pair.reference))


def other_data(pair: StepPair) -> Reason | None:
    """Return a reason if the runs are seen to train on different samples."""
    job, reference = pair.job, pair.reference
    ours, theirs = _rows(job), _rows(reference)
    if (
        not shows_data(pair)
        or ours == theirs
        or _bag(job) == _bag(reference)
        or _differ_only_in_padding(job, reference)
    ):
        return None
    counts = (len(ours), len(theirs), len(ours & theirs))
    return Reason(Why.OTHER_SAMPLES, job=reference.name, steps=(job.number,), numbers=counts)


def other_inputs(pair: StepPair) -> Reason | None:
    """Return a reason if something other than the gradients' way through the ranks can explain a difference."""
    job, reference = pair.job, pair.reference
    if reason := other_data(pair):
        return reason
    all_passes = [*job.passes, *reference.passes]
    if any(passes.is_random for passes in all_passes):
        return Reason(Why.RANDOM_FORWARD, job=reference.name)
    if any(passes.has_batch_norm for passes in all_passes) and job.passes[0].bags != reference.passes[0].bags:
        return Reason(Why.BATCH_NORM, job=reference.name)
    return None


def stalled_sums(pair: StepPair) -> Reason | None:
    """Return a reason if every wrong gradient is a sum in 16 bits that may have stopped growing.

    A bias adds terms of one sign, so its stalled sum can be a clean multiple. That of a weight is not.
    """
    wrong, differences = pair.before.is_wrong, pair.before.differences
    is_stalled = np.isin(pair.in_job, list(pair.job.stalled)) | np.isin(pair.in_reference, list(pair.reference.stalled))
    is_a_weight = np.array([param.name.endswith("weight") for param in pair.params])
    is_a_multiple = (differences.angle <= pair.rtol) & (np.abs(differences.norm_ratio - 1) > WIDEST)
    if (wrong & (~is_stalled | (is_a_weight & is_a_multiple) | np.isin(pair.in_job, pair.job.apart))).any():
        return None
    return Reason(Why.STALLED_SUMS, names=pair.names(wrong))


def too_coarse(pair: StepPair) -> Reason | None:
    """Return a reason if products in 8 bits turn every gradient about as far as the wrong ones are turned."""
    differences, wrong = pair.before.differences, pair.before.is_wrong
    if not pair.precision.has_float8 or pair.job.apart.size or not pair.is_telling.any():
        return None
    usual = float(np.median(differences.angle[pair.is_telling]))
    is_rounding = (differences.angle < MEASURED_MULTIPLE * usual) & (np.abs(differences.norm_ratio - 1) < WIDEST)
    return Reason(Why.TOO_SENSITIVE, names=pair.names(wrong)) if is_rounding[wrong].all() else None


def unseen_clip(pair: StepPair) -> Reason | None:
    """Return a reason if the optimizers consume the same gradients, and only one run's clip was found."""
    runs = (pair.job, pair.reference)
    unseen = [run for run in runs if run.is_clip_unseen] or [run for run in runs if not run.has_clip]
    if not unseen or not any(run.has_clip for run in runs) or pair.after.is_wrong.any():
        return None
    return Reason(Why.CLIP_NOT_FOUND, job=unseen[0].name)


def partly_compared(pair: StepPair) -> Iterator[Reason]:
    """Yield what a comparison of these runs cannot show."""
    if (unplaced := pair.has_gradient & ~pair.is_placed).any():
        yield Reason(Why.ONLY_NORMS, names=pair.names(unplaced))
    if (loose := pair.is_telling & (pair.rtol > WIDEST)).any():
        yield Reason(Why.TOO_SENSITIVE, names=pair.names(loose))
    if pair.reference.is_clip_wrong:
        yield Reason(Why.REFERENCE_CLIP_WRONG)


def sensitivity_of(pair: StepPair) -> Sensitivity | None:
    """Return what a run from nudged weights shows of the run that it is paired with, if the two are comparable."""
    nudge = pair.job.model.recording.settings.nudge
    if other_model(pair) or other_inputs(pair):
        return None
    if np.median(pair.weights.error) > 2 * nudge + pair.precision.roundoff:
        return None  # the script draws other weights each time
    differences, is_telling, columns = pair.before.differences, pair.is_telling, []
    for values in (differences.error, np.abs(differences.norm_ratio - 1)):
        column = np.full(len(pair.reference.model.params), np.median(values[is_telling]) if is_telling.any() else 0.0)
        np.maximum.at(column, pair.in_reference[is_telling], values[is_telling])
        columns.append(column)
    return Sensitivity(*columns)
