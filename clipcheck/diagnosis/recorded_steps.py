"""Finds the causes of what a recorded step shows by itself, outside its clip."""

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import Quoted
from clipcheck.diagnosis.gradients import never_summed
from clipcheck.judge.joining.layouts import param_layouts
from clipcheck.judge.step_checks import CheckedStep


def step_causes(checked: CheckedStep) -> list[Cause]:
    """Return the causes. Replicas that differ through a fault of the clip get none here."""
    causes = [] if checked.step.skipping else _of_unequal_replicas(checked)
    for finding in checked.other_failures:
        if finding.means is None or (finding.means is CauseKind.RANK_ROUNDING and checked.wrong_clipping):
            continue
        name = finding.verdict.failed()[0]
        check = finding.verdict.checks[name]
        causes.append(Cause(finding.means, ranks=check.ranks, evidence=Quoted(name, check.message)))
    return causes


def _of_unequal_replicas(checked: CheckedStep) -> list[Cause]:
    step = checked.step
    numbers = step.replicas.params
    if step.is_summed_after_the_clip:
        return [Cause(CauseKind.CLIPPED_EARLY, step.model.names(numbers))]
    # Ranks that share one batch need not sum their gradients, which differ as soon as any of their weights do.
    if not numbers.size or (checked.starts_apart and len({tuple(passes.rows) for passes in step.passes}) == 1):
        return []
    if not step.has_clip and (turned := step.replicas.turned(step.precision.roundoff)).size:
        numbers = turned  # a clip that was not found has given each rank's other gradients a factor of its own
    axes_by_name = {step.model.params[number].name: step.replicas.axes(number) for number in numbers.tolist()}
    return never_summed(axes_by_name, list(param_layouts(step).values()))
