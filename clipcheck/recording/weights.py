"""The weight of each microbatch and rank in a job's gradients, as the report draws it."""

import numpy as np

from clipcheck.core.results import WeightsRecord
from clipcheck.core.verdict import CheckName
from clipcheck.judge.joining.contributions import Contributions
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.joining.weighing import Weighting
from clipcheck.judge.reference import FEW_ELEMENTS
from clipcheck.recording.judged_job import JudgedJob

_MOST_NAMES = 3


def weights_of(job: JudgedJob) -> list[WeightsRecord]:
    """Return a record for each weighting of the step that is shown, or of the probe if only that counts wrongly.

    Any weights would fit a gradient of a few elements, so those are left out.
    """
    checked = job.shown
    if checked and job.probe and not checked.verdict.failed() and CheckName.COUNTED_ONCE in job.probe.verdict.failed():
        checked = job.probe
    if checked is None or checked.step.skipping:
        return []
    step = checked.step
    weightings = list(step.weighing.weightings)
    if step.replicas.params.size:  # these are weighed as their first replicas have them
        is_apart = np.isin(np.arange(len(step.model.params)), step.replicas.params)
        weightings += step.weigh(step.before, is_apart).weightings
    weightings.sort(key=lambda weighting: weighting.is_even)
    telling = [one for one in weightings if one.kept is None and step.model.sizes[one.params].max() > FEW_ELEMENTS]
    return [_record(step, weighting) for weighting in telling]


def _row_label(given: Contributions, row: int) -> str:
    first, *others = given.microbatches_in(np.arange(given.shape[0]) == row)
    return f"{first + 1} to {others[-1] + 1}" if others else str(first + 1)


def _record(step: RecordedStep, weighting: Weighting) -> WeightsRecord:
    is_uneven = np.abs(weighting.cells - 1) > weighting.tolerance
    cells = np.where(weighting.is_zero, 0.0, weighting.cells)
    weights = []
    for row in cells.tolist():
        weights.append([None if np.isnan(weight) else float(f"{weight:.3g}") for weight in row])
    return WeightsRecord(
        step=step.number,
        parameters=step.model.names(weighting.params[:_MOST_NAMES]),
        count=len(weighting.params),
        microbatches=[_row_label(step.contributions, row) for row in range(len(weights))],
        weights=weights,
        uneven=[(row, rank) for row, rank in np.argwhere(is_uneven).tolist()],
    )
