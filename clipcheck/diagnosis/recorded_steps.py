"""Finds the causes of what a recorded step shows by itself, outside its clip."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from clipcheck.core.causes import Cause, CauseKind
from clipcheck.core.evidence import (
    Divisor,
    OtherTotal,
    OtherWeight,
    Quoted,
    Rescaled,
    ShortWindow,
    Unreceived,
    UnsummedShards,
)
from clipcheck.diagnosis.factors import axis_divisors, matching_divisors
from clipcheck.diagnosis.fields import located
from clipcheck.diagnosis.gradients import never_summed
from clipcheck.judge.joining.layouts import param_layouts
from clipcheck.judge.joining.steps import RecordedStep
from clipcheck.judge.step_checks import CheckedStep

_OF_ANY_TURN = (CauseKind.UNEXPLAINED, CauseKind.MICROBATCHES_DROPPED, CauseKind.CLIPPED_EARLY)


def step_causes(checked: CheckedStep) -> list[Cause]:
    """Return the causes. Replicas that differ through a fault of the clip get none here."""
    causes = [] if checked.step.skipping or checked.step.is_probe else _of_unequal_replicas(checked)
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
    unreceived = _unreceived(step, numbers)
    causes = never_summed(axes_by_name, list(param_layouts(step).values()))
    return [dataclasses.replace(cause, evidence=unreceived) for cause in causes]


def _unreceived(step: RecordedStep, numbers: np.ndarray) -> Unreceived | None:
    """Return the microbatches that the first replicas lack from other ranks, if they have the rest."""
    given = step.contributions
    main = step.weigh(step.before, np.isin(np.arange(len(step.model.params)), numbers)).main
    lacking = np.zeros(0, bool) if main is None else main.lacking_rows
    return Unreceived(given.microbatches_in(lacking), given.microbatches) if 0 < lacking.sum() < len(lacking) else None


def completed(cause: Cause, step: RecordedStep) -> Cause:
    """Return a cause that a check has found, with its placement, and with the numbers of the job that its factor is."""
    if isinstance(cause.evidence, OtherWeight | OtherTotal) and cause.factor is not None:
        axes = step.model.axes
        divisors = axis_divisors(dict(axes.arranged().grid) | {"ep": axes.sizes.get("ep", 1)})
        if isinstance(cause.evidence, OtherTotal):
            divisors.append(Divisor("microbatches", step.tokens.microbatches))
        matches = matching_divisors(cause.factor, divisors, step.precision.half_digits)
        matches = tuple(subset for subset in matches if any(divisor.axis == "ep" for divisor in subset)) or matches
        named = tuple(divisor.axis for subset in matches[:1] for divisor in subset if divisor.of == "axis")
        cause = dataclasses.replace(cause, axes=named, evidence=dataclasses.replace(cause.evidence, matches=matches))
    return located(cause, list(param_layouts(step).values()))


def first_of_each(causes: Sequence[Cause]) -> list[Cause]:
    """Return each fault once, as the first step that has it shows it. A factor is a fault of its own."""
    firsts: dict[tuple, Cause] = {}
    for cause in causes:
        is_factor = isinstance(cause.evidence, OtherWeight)
        is_unequal = cause.kind is CauseKind.TOKEN_WEIGHTING
        firsts.setdefault((cause.kind, cause.factor if is_factor else is_unequal or type(cause.evidence)), cause)
    return _without_symptoms_of_unsummed_shards(list(firsts.values()))


def _without_symptoms_of_unsummed_shards(causes: list[Cause]) -> list[Cause]:
    """Where FSDP sums nothing, a parameter with passes of its own, such as a chunked head, can fit other faults."""
    unsummed = next((cause for cause in causes if isinstance(cause.evidence, UnsummedShards)), None)
    if unsummed is None:
        return causes
    lacking = [cause for cause in causes if cause.kind is CauseKind.NEVER_SUMMED]
    names = tuple(dict.fromkeys(name for cause in (unsummed, *lacking) for name in cause.parameters))
    others = [cause for cause in causes if not (cause.parameters and set(cause.parameters) <= set(names))]
    return [dataclasses.replace(unsummed, parameters=names), *others]


def with_comparison(own: Sequence[Cause], compared: Sequence[Cause]) -> list[Cause]:
    """Return the causes that a job shows by itself, and those further ones that its reference shows.

    Gradients that a miscounted microbatch has turned differ in ways that are no fault of their own.
    """
    kinds = {cause.kind for cause in own}
    further = []
    for cause in compared:
        if cause.kind is CauseKind.GRADIENT_FACTOR:
            is_known = any(cause.parameters and set(cause.parameters) <= set(one.parameters) for one in own)
            is_known |= any(isinstance(one.evidence, ShortWindow | Rescaled) for one in own)
        else:
            is_known = cause.kind in kinds or (bool(own) and cause.kind in _OF_ANY_TURN)
        if not is_known:
            further.append(cause)
    return [*own, *further]
