"""Turns judged recordings into the records of a results file."""

from collections.abc import Iterator, Sequence

import msgspec

from clipcheck.core.norms import norm_label
from clipcheck.core.outcome import Comparison, Judged, WholeFigures
from clipcheck.core.recordings import Recording
from clipcheck.core.results import RECORDED, CallRecord, ImplRecord, ParamRecord, Result, Run
from clipcheck.core.secrets import masked_command
from clipcheck.core.simulated import DEVICE_TYPE
from clipcheck.core.verdict import BITWISE, BOUNDED, OUTSIDE, CheckName, Verdict
from clipcheck.core.version import __version__
from clipcheck.judge.pair_checks import compare_values
from clipcheck.judge.pair_figures import whole_figures
from clipcheck.judge.pairs import StepPair
from clipcheck.recording.coverage import not_judged_reasons
from clipcheck.recording.judged_job import JudgedJob
from clipcheck.recording.notes import notes_on
from clipcheck.recording.weights import weights_of
from clipcheck.reports.from_outcome import CaseInfo, to_call, to_result
from clipcheck.reports.remark_text import note_words, reason_words

IMPL = "job"
_COMPARISONS = (CheckName.SYNCED, CheckName.PARITY)


def describe_run(recordings: Sequence[Recording], command: Sequence[str], bitwise: bool) -> Run:
    """Return the first line of the results. It names every version, device and backend among the recordings."""
    ranks = [recording.ranks[0] for recording in recordings if recording.ranks]

    def all_of(values: Iterator[str]) -> str:
        return " and ".join(dict.fromkeys(filter(None, values)))

    versions = {name: all_of(rank.process.versions.get(name, "") for rank in ranks) for name in ("torch", "python")}
    unknown = "sim" if all(recording.is_simulated for recording in recordings) else "an unknown device"
    return Run(
        versions={"clipcheck": __version__} | {name: version for name, version in versions.items() if version},
        device=all_of(device for recording in recordings for device in recording.devices) or unknown,
        backend=all_of(rank.process.backend.replace(f"{DEVICE_TYPE}:", "") for rank in ranks) or "no backend",
        nodes=max(len({launch.host for launch in recording.launches}) for recording in recordings),
        command=masked_command(command),
        started=min(launch.started for recording in recordings for launch in recording.launches),
        bitwise=bitwise,
        impls={IMPL: ImplRecord()},
        rerun=(),
    )


def result_of(job: JudgedJob, bitwise: bool) -> Result:
    """Return the record of one recording. If some of it was not judged, it can fail but not pass."""
    recording, shown = job.recording, job.shown
    pair = job.comparer.shown if job.comparer else None
    clip = shown.shown_clipping if shown else None
    case = CaseInfo(
        f"{RECORDED}/{recording.name}",
        IMPL,
        RECORDED,
        recording.name,
        norm_label(float(clip.p) if clip else 2.0),
        shown.step.precision.dtype if shown else "",
        job.model.axes.grid if shown else (),
    )
    values = _values_alone(job) if pair is None else compare_values(pair)
    wholes = WholeFigures() if pair is None else whole_figures(pair, job.verdicts[pair.job.number])
    outcome = Judged(job.verdict, clip.deciding_call if clip else None, job.diagnosis, first_step=values, wholes=wholes)
    seconds = max(ending.seconds if ending else 0.0 for ending in recording.endings)
    reasons = [reason_words(reason) for reason in not_judged_reasons(job)]
    notes = [note_words(*paragraph) for paragraph in notes_on(job, is_judged_in_full=not reasons)]
    result = to_result(case, outcome, seconds, _COMPARISONS if bitwise else (), recording.script)
    result = msgspec.structs.replace(
        result,
        norms=clip.norms if clip else (),
        logged=clip.logged if clip else (),
        calls=_shown_call(job),
        steps=list(job.steps.values()),
        collectives=None,
        params=_params(job, pair),
        contributions=weights_of(job),
        reference=job.reference.recording.name if job.reference else "",
        step=pair.job.number if pair else shown.step.number if shown else 0,
        notes=[*notes, *recording.notes],
    )
    not_judged = [" ".join(words) for words in reasons]
    if reasons and result.status == "pass":
        (reason, remedy), notes = reasons[0], [*not_judged[1:], *result.notes]
        return msgspec.structs.replace(result, status="skip", reason=reason, unlock=remedy, notes=notes)
    return msgspec.structs.replace(result, not_judged=not_judged)


def _shown_call(job: JudgedJob) -> list[CallRecord]:
    if job.shown is None or (clip := job.shown.shown_clipping) is None:
        return []
    call = to_call(job.shown.step.number, clip.deciding_call, job.shown.verdict)
    return [msgspec.structs.replace(call, norms=clip.norms, logged=clip.logged)]


def _values_alone(job: JudgedJob) -> dict[CheckName, Comparison]:
    """Return the shown step's values, beside those that follow from its own gradients."""
    outline = job.outline(job.shown.step.number) if job.shown else None
    if job.shown is None or outline is None:
        return {}
    checks, clip = job.shown.verdict.checks, job.shown.shown_clipping
    expected = clip.deciding_call.expected if clip else None
    values = {CheckName.NORM: Comparison(None, [outline.true_norm])}
    if outline.norms and expected and CheckName.NORM in checks:
        values[CheckName.NORM] = Comparison(checks[CheckName.NORM], outline.norms, expected.norm)
        values[CheckName.LOGGED] = Comparison(checks[CheckName.LOGGED], outline.logged, expected.norm)
    coefficient = expected.coefficient if expected else None
    values[CheckName.COEFFICIENT] = Comparison(checks.get(CheckName.COEFFICIENT), [outline.coefficient], coefficient)
    if CheckName.GRADS in checks:
        values[CheckName.GRADS] = Comparison(checks[CheckName.GRADS])
    return values


def _params(job: JudgedJob, pair: StepPair | None) -> list[ParamRecord]:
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
            copies_error=float(outline.copies_errors[number]) if number in outline.apart else None,
        )
        records.append(_with_reference(record, pair, number) if pair is not None and is_compared else record)
    return records


def _with_reference(record: ParamRecord, pair: StepPair, number: int) -> ParamRecord:
    comparison = pair.before
    differences = comparison.differences
    grade = OUTSIDE if comparison.is_wrong[number] else BITWISE if differences.is_bitwise[number] else BOUNDED
    return msgspec.structs.replace(
        record,
        norm=float(differences.reference_norm[number]) if grade is BITWISE else record.norm,
        reference_error=float(differences.error[number]),
        reference_factor=float(differences.norm_ratio[number]),
        reference_bound=float(comparison.bound[number]),
        reference_grade="norm only" if grade is BOUNDED and not pair.is_placed[number] else grade.value,
    )
