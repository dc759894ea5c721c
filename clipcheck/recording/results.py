"""Turns judged recordings into the records of a results file."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from clipcheck.core.norms import norm_label
from clipcheck.core.outcome import Comparison, Judged, WholeFigures
from clipcheck.core.results import RECORDED, CallRecord, ImplRecord, ParamRecord, Result, Run
from clipcheck.core.secrets import masked_command
from clipcheck.core.simulated import DEVICE_TYPE
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName, Verdict
from clipcheck.core.version import __version__
from clipcheck.recording.judging.bounds import MEASURED_MULTIPLE, Precision
from clipcheck.recording.judging.comparing import compare_values
from clipcheck.recording.judging.coverage import gaps_of
from clipcheck.recording.judging.gaps import how_it_ended
from clipcheck.recording.judging.jobs import JudgedJob
from clipcheck.recording.judging.pairs import Pair
from clipcheck.recording.judging.whole_figures import whole_figures
from clipcheck.recording.reading import Recording
from clipcheck.reports.cause_text.phrases import some, steps_in_words
from clipcheck.reports.from_outcome import CaseInfo, to_call, to_result

IMPL = "job"
_COMPARISONS = (CheckName.SYNCED, CheckName.PARITY)


def describe_run(recordings: Sequence[Recording], command: Sequence[str], bitwise: bool) -> Run:
    """Return the first line of the results. It names every version, device and backend among the recordings."""
    ranks = [each.ranks[0] for each in recordings if each.ranks]

    def all_of(values: Iterator[str]) -> str:
        return " and ".join(dict.fromkeys(filter(None, values)))

    versions = {name: all_of(rank.process.versions.get(name, "") for rank in ranks) for name in ("torch", "python")}
    unknown = "sim" if all(each.is_simulated for each in recordings) else "an unknown device"
    return Run(
        versions={"clipcheck": __version__} | {name: version for name, version in versions.items() if version},
        device=all_of(device for each in recordings for device in each.devices) or unknown,
        backend=all_of(rank.process.backend.replace(f"{DEVICE_TYPE}:", "") for rank in ranks) or "no backend",
        nodes=max(len({launch.host for launch in each.launches}) for each in recordings),
        command=masked_command(command),
        started=min(launch.started for each in recordings for launch in each.launches),
        bitwise=bitwise,
        impls={IMPL: ImplRecord()},
        rerun=(),
    )


def result_of(job: JudgedJob, bitwise: bool) -> Result:
    """Return the record of one recording. With a gap, it can fail but not pass."""
    recording, shown = job.recording, job.shown
    pair = job.comparer.shown if job.comparer else None
    clip = shown.shown if shown else None
    case = CaseInfo(
        f"{RECORDED}/{recording.name}",
        IMPL,
        RECORDED,
        recording.name,
        norm_label(float(clip.clipping.p) if clip else 2.0),
        shown.step.precision.dtype if shown else "",
        job.model.axes.grid if shown else (),
    )
    values = _values_alone(job) if pair is None else compare_values(pair)
    wholes = WholeFigures() if pair is None else whole_figures(pair, job.verdicts[pair.job.number])
    outcome = Judged(job.verdict, clip.call if clip else None, job.diagnosis, first_step=values, wholes=wholes)
    seconds = max(ending.seconds if ending else 0.0 for ending in recording.endings)
    result = to_result(case, outcome, seconds, _COMPARISONS if bitwise else ())
    result = msgspec.structs.replace(
        result,
        norms=clip.clipping.norms if clip else (),
        logged=clip.clipping.logged if clip else (),
        calls=_shown_call(job),
        steps=list(job.steps.values()),
        collectives=None,
        params=_params(job, pair),
        reference=job.reference.recording.name if job.reference else "",
        step=pair.job.number if pair else shown.step.number if shown else 0,
        notes=list(_notes(job, pair)),
    )
    gaps = gaps_of(job)
    not_judged = [" ".join(gap) for gap in gaps]
    if gaps and result.status == "pass":
        first, notes = gaps[0], [*not_judged[1:], *result.notes]
        return msgspec.structs.replace(result, status="skip", reason=first.reason, unlock=first.unlock, notes=notes)
    return msgspec.structs.replace(result, not_judged=not_judged)


def _shown_call(job: JudgedJob) -> list[CallRecord]:
    if job.shown is None or (clip := job.shown.shown) is None:
        return []
    call = to_call(job.shown.step.number, clip.call, job.shown.verdict)
    return [msgspec.structs.replace(call, norms=clip.clipping.norms, logged=clip.clipping.logged)]


def _values_alone(job: JudgedJob) -> dict[CheckName, Comparison]:
    """Return the shown step's values, beside those that follow from its own gradients."""
    outline = job.outline(job.shown.step.number) if job.shown else None
    if job.shown is None or outline is None:
        return {}
    checks, clip = job.shown.verdict.checks, job.shown.shown
    expected = clip.call.expected if clip else None
    found = {CheckName.NORM: Comparison(None, [outline.true_norm])}
    if outline.norms and expected and CheckName.NORM in checks:
        found[CheckName.NORM] = Comparison(checks[CheckName.NORM], outline.norms, expected.norm)
        found[CheckName.LOGGED] = Comparison(checks[CheckName.LOGGED], outline.logged, expected.norm)
    coefficient = expected.coefficient if expected else None
    found[CheckName.COEFFICIENT] = Comparison(checks.get(CheckName.COEFFICIENT), [outline.coefficient], coefficient)
    if CheckName.GRADS in checks:
        found[CheckName.GRADS] = Comparison(checks[CheckName.GRADS])
    return found


def _params(job: JudgedJob, pair: Pair | None) -> list[ParamRecord]:
    """Return every parameter that has a gradient, in the order of the model."""
    outline = pair.job if pair else job.outline(job.shown.step.number) if job.shown else None
    if outline is None:
        return []
    verdict: Verdict = job.verdict
    records = []
    for number, param in enumerate(outline.model.params):
        is_compared = pair is not None and number < len(pair.params) and pair.has_gradient[number]
        if not (is_compared or outline.before.exists[number]):
            continue
        wrong = verdict.wrong.get(param.name, {})
        record = ParamRecord(
            name=param.name,
            placement=str(param.placement) if param.is_placed else "plain, at unknown positions",
            error=verdict.params.get(param.name),
            ranks=list(wrong),
            factor=next(iter(wrong.values()), None),
            norm=float(outline.before.norm[number]),
            copies_differ=number in outline.apart,
        )
        records.append(_with_reference(record, pair, number) if pair is not None and is_compared else record)
    return records


def _with_reference(record: ParamRecord, pair: Pair, number: int) -> ParamRecord:
    graded = pair.before
    found = graded.differences
    grade = OUTSIDE if graded.is_wrong[number] else BITWISE if found.is_bitwise[number] else BOUNDED
    return msgspec.structs.replace(
        record,
        norm=float(found.norm[number]) if grade is BITWISE else record.norm,
        reference_error=float(found.error[number]),
        reference_factor=float(found.factor[number]),
        reference_bound=float(graded.bound[number]),
        reference_grade="norm only" if grade is BOUNDED and not pair.is_placed[number] else grade.value,
    )


def _notes(job: JudgedJob, pair: Pair | None) -> Iterator[str]:
    """Yield what was judged, and by which bound, and then what was not."""
    if job.shown is not None:
        yield _what_was_judged(job, pair)
        yield from _about_the_clip(job)
    if job.alignment.note:
        yield job.alignment.note
    if job.recording.is_simulated:
        yield "It ran on simulated GPUs. No GPU was used."
    if not gaps_of(job) and not job.recording.is_orderly:
        ending = next(each for each in job.recording.endings if each is None or not each.is_orderly)
        yield f"After the recorded steps, the job {how_it_ended(ending)}."
    yield from job.recording.notes


def _what_was_judged(job: JudgedJob, pair: Pair | None) -> str:
    text = f"Judged by itself in {steps_in_words(list(job.verdicts))}"
    if pair is None or job.comparer is None:
        return f"{text}."
    name = pair.reference.model.recording.name
    return f"{text}, and against {name} in {steps_in_words(list(job.comparer.verdicts))}. {_bound(pair)}"


def _bound(pair: Pair) -> str:
    precision: Precision = pair.precision
    bound, derived = float(np.median(pair.distance)), f"derived from {precision.dtype}"
    if precision.has_kinks:
        derived += " and from kinks such as ReLU's"
    if pair.measured is not None:
        moved = float(np.median(pair.measured.errors))
        if bound > precision.distance and math.isclose(bound, MEASURED_MULTIPLE * moved):
            return f"The bound is {bound:.2g}, measured: one rounding of the weights moves a gradient by {moved:.2g}."
        derived += f". One rounding of the weights was measured to move a gradient by {moved:.2g}"
    if bound > precision.distance:
        return f"The bound is {bound:.2g}, measured: rounding in {precision.dtype} turns the median gradient."
    return f"The bound is {bound:.2g}, {derived}."


def _about_the_clip(job: JudgedJob) -> Iterator[str]:
    assert job.shown is not None
    step, clip = job.shown.step, job.shown.shown
    if any(rank.late_clips for rank in job.recording.ranks):
        yield "It clips after the optimizer's step."
    elif not job.clip.has_acted and not job.clip.has_limit:
        if job.probe is not None and not job.probe.clip.has_acted and not gaps_of(job):
            yield f"It has no clip: a norm of {job.probe.clip.largest_norm:.2g} reached the optimizer unchanged."
    elif not job.clipped_steps and not job.shown.verdict.failed():
        yield "Its clip is not judged by itself: it does not give one factor to each set of gradients, once."
    elif clip is not None and not clip.clipping.first_call.function:
        yield "No known clip is called, so only the factors on its gradients are judged. --clip names a function."
    elif clip is not None and not any(norm is not None for norm in clip.clipping.norms):
        yield "Its clip returns no norm, so only the factors that it applies are judged."
    elif clip is not None and not any(call and call.pieces for call in clip.clipping.calls):
        yield "Its clip is given no gradient, as happens with a generator that is already used up."
    if job.probe is not None and job.probe.clip.has_acted:
        yield "Its clip did not act in those steps, so it was made to in a further run, with a larger loss."
    if job.shown.unclipped.any():
        yield f"It leaves {some(step.model.names(job.shown.unclipped))} out of its clip, which is taken as meant."
    if clip is not None and (estimated := step.before.wholes.is_estimate & clip.clipping.members).any():
        bound = clip.call.expected.bounds.norm
        names = some(step.model.names(estimated))
        yield f"The Partial terms of {names} are too large to keep, so the norm is judged only within {bound:.2g}."
    if step.passes[0].early_clips:
        yield "It also clips before the last backward pass of a step. Only the last clip is judged."
    if unplaced := [param.name for param in step.model.params if not param.is_placed and job.reference is None]:
        yield f"Ranks hold different tensors under {some(unplaced)}, at unknown positions. Each counts once."
