"""An audit from start to end."""

import dataclasses
import math
import platform
import shlex
import sys
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.api import Context
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.job_layout import Difference, Disagreement, JobLayout
from clipcheck.auditing.local_params import LocalModel, LocalParam
from clipcheck.auditing.measuring import Measures
from clipcheck.auditing.prober import AuditedJob, JobProber, PeersStranded
from clipcheck.auditing.request import Request, Resolved, resolve
from clipcheck.auditing.result import AuditResult
from clipcheck.auditing.saved import keep_random_state
from clipcheck.auditing.synced import Synced
from clipcheck.core.causes import Diagnosis
from clipcheck.core.errors import InputError
from clipcheck.core.expected import Expected
from clipcheck.core.norms import norm_label
from clipcheck.core.outcome import Broken, Judged, NotJudged, Outcome
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.results import ImplRecord, Run
from clipcheck.core.text import name_ranks
from clipcheck.core.verdict import Check, CheckName, Grade, Verdict
from clipcheck.core.version import __version__
from clipcheck.diagnosis import attempt, diagnose_call, diagnose_failure, diagnose_synced, never_summed
from clipcheck.judge.calls import judge_call
from clipcheck.reports.from_outcome import CaseInfo, to_result

WIDE_BOUND = 0.05
"""Above this bound on the norm, the result warns that a fault could hide."""

_DIFFERENCE_WORDS = {
    Difference.HELD: "is held by only one of",
    Difference.SHAPE: "has different shapes on",
    Difference.GRADIENT: "has a gradient on only one of",
    Difference.VALUES: "holds different values on",
}


def run_audit(request: Request) -> AuditResult:
    """Audit the clip on this rank, together with all the others."""
    start, channel = time.perf_counter(), Channel()
    resolved = resolve(request, channel)
    mesh = request.mesh
    if mesh is None:
        mesh = _largest_mesh(param for param in resolved.params if not param.facts.expert)
    layout = JobLayout(channel, resolved.params, mesh, request.pp_mesh)
    if not any(param.live for param in layout.params):
        raise InputError("clipcheck.audit: no parameter has a gradient. Call it after backward(), before zero_grad().")
    context = Context(
        layout=dict(layout.grid),
        device=_device_type(mesh, resolved.params),
        mesh=mesh,
        expert_mesh=_largest_mesh(param for param in resolved.params if param.facts.expert),
        pp_mesh=request.pp_mesh,
        facts={param.parameter: param.facts for param in resolved.params},
    )
    model = LocalModel(layout.own)
    job = AuditedJob(
        channel, layout.params, model, resolved.clipper, context, request.norm_type, float(request.timeout)
    )
    try:
        with keep_random_state():
            outcome, notes = _examine(request, resolved, layout, job)
    except PeersStranded as error:
        raise RuntimeError(str(error)) from error.__cause__
    finally:
        model.close()
    result = to_result(_describe_case(request, resolved, layout), outcome, time.perf_counter() - start)
    return AuditResult(_describe_run(resolved, context.device), result, notes, channel.rank)


def _largest_mesh(params: Iterable[LocalParam]) -> DeviceMesh | None:
    meshes = {id(param.mesh): param.mesh for param in params if param.mesh is not None}
    return max(meshes.values(), key=lambda mesh: (mesh.size(), mesh.ndim), default=None)


def _device_type(mesh: DeviceMesh | None, params: Sequence[LocalParam]) -> str:
    if mesh is not None:
        return mesh.device_type
    if params:
        return params[0].parameter.device.type
    return "cuda" if torch.cuda.is_initialized() else "cpu"


def _describe_case(request: Request, resolved: Resolved, layout: JobLayout) -> CaseInfo:
    axes, norm = "-".join(f"{axis}{size}" for axis, size in layout.grid), norm_label(float(request.norm_type))
    dtype = "+".join(sorted({param.dtype for param in layout.params if param.live}))
    mesh = layout.grid if layout.is_in_rank_order else ()
    return CaseInfo(f"audit/{axes}/L{norm}/{dtype}", resolved.clip_name, "audit", axes, norm, dtype, mesh)


def _describe_run(resolved: Resolved, device: str) -> Run:
    clipper = resolved.clipper
    return Run(
        versions={"clipcheck": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        device=device,
        backend=str(dist.get_backend()) if dist.is_initialized() else "no backend",
        command=shlex.join(sys.argv),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        impls={resolved.clip_name: ImplRecord(eps=float(clipper.eps), package=clipper.package, shim=clipper.shim)},
        rerun=(),
    )


def _examine(request: Request, resolved: Resolved, layout: JobLayout, job: AuditedJob) -> tuple[Outcome, list[str]]:
    """Return what became of the audit, and notes on how far that can be trusted."""
    if layout.absences:
        return _cannot_judge(layout.absences, request), []
    measures, synced = job.measure(), None
    with torch.no_grad():
        if resolved.counterparts is not None:
            synced = Synced(job.channel, layout.params, job.model, resolved.counterparts, request.rtol)
        differing = measures.disagreements()
    if differing:
        return _never_summed(differing, synced) or _cannot_judge(differing, request), []
    prober = JobProber(job, lambda: measures, request.max_norm)
    try:
        observation = prober.observe()
    except RanksFailed as error:
        failure = error
        return Broken(failure, attempt(lambda: diagnose_failure(failure, layout.params))), []
    verdict = judge_call(observation)
    if measures.unequal_copies:
        checks = dict(verdict.checks)
        checks.pop(CheckName.RANKS_AGREE, None)
        verdict = dataclasses.replace(verdict, checks=checks)
    diagnosis = attempt(lambda: diagnose_call(observation, verdict, prober)) if verdict.failed() else Diagnosis()
    judged = Judged(verdict, observation, diagnosis)
    if synced is not None and math.isfinite(observation.expected.norm):
        judged = _with_synced(judged, synced, layout)
    return judged, _notes(measures, observation.expected)


def _with_synced(judged: Judged, synced: Synced, layout: JobLayout) -> Judged:
    """Add the check `synced`. If it fails, its causes come before the clip's, and its parameters are shown."""
    verdict = dataclasses.replace(judged.verdict, checks={**judged.verdict.checks, **synced.verdict.checks})
    if not synced.verdict.wrong:
        return dataclasses.replace(judged, verdict=verdict)
    verdict = dataclasses.replace(verdict, params=synced.verdict.params, wrong=synced.verdict.wrong)
    own = attempt(lambda: diagnose_synced(synced.pairs, synced.verdict, layout.axis_sizes, synced.rtol, layout.params))
    diagnosis = Diagnosis((*own.causes, *judged.diagnosis.causes), own.error + judged.diagnosis.error)
    return dataclasses.replace(judged, verdict=verdict, diagnosis=diagnosis)


def _notes(measures: Measures, expected: Expected) -> list[str]:
    notes = []
    if measures.unequal_copies:
        notes.append("copies of some gradients differ by rounding before the clip, so ranks need not agree bit for bit")
    if expected.coefficient == 1:
        notes.append("the norm is below max_norm, so scaling was not tried. Audit with a smaller max_norm too")
    if expected.bounds.norm > WIDE_BOUND:
        notes.append("rounding allows a large error here, and a small fault could hide in it. Audit in fp32 too")
    return notes


def _in_words(found: Disagreement) -> str:
    ranks = name_ranks(found.ranks).replace(", ", " and ")
    return f"`{found.param.name}` {_DIFFERENCE_WORDS[found.difference]} {ranks}"


def _never_summed(differing: Sequence[Disagreement], synced: Synced | None) -> Judged | None:
    """Fail copies that differ, where a placement calls them copies or the reference shows them to be terms."""
    by_axis: dict[str, list[Disagreement]] = {}
    for each in differing:
        placement, axes = each.param.placement, each.param.axes_between(*each.ranks)
        is_declared = not placement.plain and len(axes) == 1 and axes[0] in placement.axes
        if is_declared or (synced is not None and synced.adds_up(each.param.name)):
            by_axis.setdefault(axes[0], []).append(each)
    if not by_axis:
        return None
    first = next(iter(by_axis.values()))[0]
    check = Check(Grade.OUTSIDE, message=f"{_in_words(first)}; copies should be equal", ranks=first.ranks)
    causes = tuple(never_summed([each.param.name for each in found], axis) for axis, found in by_axis.items())
    return Judged(Verdict({CheckName.SYNCED: check}), None, Diagnosis(causes))


def _cannot_judge(found: Sequence[Disagreement], request: Request) -> NotJudged:
    more = f", and {len(found) - 1} more parameters differ" if len(found) > 1 else ""
    sentences = [f"{_in_words(found[0])}{more}.", "Nothing explains that, so the true norm is not known."]
    if request.pp_mesh is None:
        sentences.append("If those ranks are different pipeline stages, pass pp_mesh.")
    sentences.append("If they hold different shards or experts, pass facts={name: Facts(split_over=mesh)}.")
    sentences.append("If they should be copies, the gradients have not been synchronised.")
    return NotJudged("skip", " ".join(sentences))
