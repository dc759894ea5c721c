"""An audit from start to end."""

import dataclasses
import math
import platform
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from clipcheck import subjects
from clipcheck.api import Clipper, Context, Facts
from clipcheck.auditing.calling import AuditLab, Trials
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.holdings import Holding, check_fact_names, put_back, take_holdings
from clipcheck.auditing.job_layout import JobLayout
from clipcheck.auditing.measuring import Disagreement, Measures, absences
from clipcheck.auditing.result import AuditResult
from clipcheck.auditing.synced import Synced, find_counterparts
from clipcheck.core.errors import InputError
from clipcheck.core.norms import norm_label
from clipcheck.core.rank_states import RanksFailed
from clipcheck.core.records import OUTSIDE, Check
from clipcheck.core.results import ImplRecord, Result, Run
from clipcheck.core.text import name_ranks
from clipcheck.core.version import __version__
from clipcheck.diagnosis import diagnose, syncing
from clipcheck.diagnosis.evidence import Evidence
from clipcheck.fixtures.recording import cause_details, check_details, trouble_details, verdict_details
from clipcheck.judge import judge_call
from clipcheck.reports.encoding import to_json_value

WIDE_BOUND = 0.05


class Request(NamedTuple):
    """The arguments of `clipcheck.audit`."""

    model: Any
    clip: Any
    max_norm: Any
    norm_type: Any
    pp_mesh: DeviceMesh | None
    facts: Mapping[Any, Facts]
    mesh: DeviceMesh | None
    reference: Any
    rtol: float | None
    timeout: float


def _clipper(clip: Any) -> tuple[str, Clipper]:
    try:
        loaded = subjects.load(subjects.resolve([clip])[0]) if isinstance(clip, str) else subjects.adapt(clip)
    except InputError as error:
        raise InputError(f"clip: {str(error).removeprefix('--impl ')}") from error
    if loaded.kind == "trainer":
        raise InputError("clip is a Trainer, which owns a whole step. Pass a function or a Clipper.")
    named = getattr(clip, "func", clip)
    return clip if isinstance(clip, str) else getattr(named, "__name__", type(named).__name__), loaded.make()


def _check_numbers(request: Request) -> None:
    for name, lowest in (("max_norm", 0), ("norm_type", 1), ("rtol", 0), ("timeout", 0.001)):
        value = getattr(request, name)
        try:
            is_valid = (name, value) == ("rtol", None) or float(value) >= lowest
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(f"{name} is {value!r}. Give a number from {lowest} up.")
    if request.pp_mesh is not None and getattr(request.pp_mesh, "ndim", 0) != 1:
        raise InputError('pp_mesh should be a 1D DeviceMesh, such as mesh["pp"].')
    if not isinstance(request.mesh, DeviceMesh | None):
        raise InputError("mesh should be the DeviceMesh of this stage's ranks.")


def _agree(channel: Channel, trouble: str, settings: Any = None) -> None:
    """Bad input on one rank raises on all, so that none is left waiting."""
    told = channel.gather([trouble, settings])
    if ranks := [rank for rank, (own, _) in enumerate(told) if own]:
        where = f" on {name_ranks(ranks)}" * (len(ranks) < len(told))
        raise InputError(f"clipcheck.audit{where}: {told[ranks[0]][0]}")
    if any(own != told[0][1] for _, own in told):
        raise InputError(
            "clipcheck.audit: give every rank the same max_norm, norm_type and rtol, and a reference or none."
        )


def _largest(meshes: Sequence[DeviceMesh | None]) -> DeviceMesh | None:
    return max((m for m in meshes if m is not None), key=lambda mesh: (mesh.size(), mesh.ndim), default=None)


def conduct(request: Request) -> AuditResult:
    start, channel = time.perf_counter(), Channel()
    try:
        _check_numbers(request)
        name, clipper = _clipper(request.clip)
        holdings = take_holdings(request.model, request.facts)
        wholes = None if request.reference is None else find_counterparts(request.reference, holdings)
    except InputError as error:
        _agree(channel, str(error))
        raise
    p = float(request.norm_type)
    _agree(channel, "", [float(request.max_norm), p, request.rtol, wholes is None])
    if any(channel.gather(any(isinstance(key, str) for key in request.facts))):
        everyone = channel.gather([holding.name for holding in holdings])
        _agree(channel, check_fact_names(request.facts, (each for own in everyone for each in own)))
    dense = _largest([holding.mesh for holding in holdings if not holding.facts.expert])
    mesh = dense if request.mesh is None else request.mesh
    survey = JobLayout(channel, holdings, mesh, request.pp_mesh)
    dtypes = sorted({each.entry.dtype for each in survey.logicals if each.entry.elements is not None})
    if not dtypes:
        raise InputError("clipcheck.audit: no parameter has a gradient. Call it after backward(), before zero_grad().")
    fallback = "cuda" if torch.cuda.is_initialized() else "cpu"
    device = mesh.device_type if mesh is not None else holdings[0].parameter.device.type if holdings else fallback
    context = Context(
        layout=dict(survey.axes),
        device=device,
        mesh=mesh,
        expert_mesh=_largest([holding.mesh for holding in holdings if holding.facts.expert]),
        pp_mesh=request.pp_mesh,
        facts={holding.parameter: holding.facts for holding in holdings},
    )
    notes: list[str] = []
    with put_back(holdings):
        trials = Trials(channel, survey, holdings, clipper, context, request.norm_type, request.timeout)
        details = _examine(request, trials, wholes, notes)
    layout, dtype = "-".join(f"{axis}{size}" for axis, size in survey.axes), "+".join(dtypes)
    fields = dict(
        id=f"audit/{layout}/L{norm_label(p)}/{dtype}",
        impl=channel.gather(name)[0],
        suite="audit",
        layout=layout,
        norm=norm_label(p),
        dtype=dtype,
        seconds=round(time.perf_counter() - start, 4),
        mesh=survey.axes if survey.is_in_rank_order else (),
        **details,
    )
    result = msgspec.convert(to_json_value(fields), Result, strict=False)
    return AuditResult(_run(result.impl, clipper, device), result, notes, channel.rank)


def _run(name: str, clipper: Clipper, device: str) -> Run:
    return Run(
        versions={"clipcheck": __version__, "torch": torch.__version__, "python": platform.python_version()},
        device=device,
        backend=str(dist.get_backend()) if dist.is_initialized() else "no backend",
        command=shlex.join(sys.argv),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        impls={name: ImplRecord(eps=clipper.eps, package=clipper.package, shim=clipper.shim)},
        rerun=(),
    )


def _examine(request: Request, trials: Trials, wholes: Sequence[Any] | None, notes: list[str]) -> dict[str, Any]:
    """The details of the result."""
    channel, survey = trials.channel, trials.survey
    holdings: Sequence[Holding] = trials.holdings
    if lacking := absences(survey):
        return _cannot_judge(lacking, request)
    with torch.no_grad():
        measures = Measures(channel, survey, holdings, 1, trials.p)
        pairs = None if wholes is None else list(zip(holdings, wholes, strict=True))
        synced = None if pairs is None else Synced(channel, survey, measures, pairs, request.rtol)
    if differing := measures.disagreements():
        return _never_summed(differing, survey, synced) or _cannot_judge(differing, request)
    try:
        call = trials.call(measures, request.max_norm)
    except RanksFailed as failure:
        return trouble_details(failure, {})
    verdict, expected = judge_call(call), call.expected
    if not measures.copies_are_bitwise:
        notes.append("copies of some gradients differ by rounding before the clip, so ranks need not agree bit for bit")
        verdict = dataclasses.replace(verdict, checks={k: v for k, v in verdict.checks.items() if k != "ranks_agree"})
    if expected.coefficient == 1:
        notes.append("the norm is below max_norm, so scaling was not tried. Audit with a smaller max_norm too")
    if expected.bounds.norm > WIDE_BOUND:
        notes.append("rounding allows a large error here, and a small fault could hide in it. Audit in fp32 too")
    causes = []
    if synced is not None and math.isfinite(expected.norm):
        causes += [synced.explain()] if synced.verdict.wrong else []
    if failed := verdict.failed():
        causes.append(diagnose(Evidence(trials.p, call, verdict.checks, failed, AuditLab(trials, measures, expected))))
    if synced is not None and math.isfinite(expected.norm):
        shown = synced.verdict if synced.verdict.wrong else verdict
        verdict = dataclasses.replace(verdict, checks={**verdict.checks, **synced.verdict.checks})
        verdict = dataclasses.replace(verdict, params=shown.params, wrong=shown.wrong)
    placements = {logical.name: logical.entry.placement for logical in survey.logicals}
    details = verdict_details(verdict, call, placements, False, {})
    if causes:
        details |= cause_details(causes[0]._replace(sentence=" Also: ".join(cause.sentence for cause in causes)))
    return details


def _in_words(found: Disagreement) -> str:
    return f"`{found.logical.name}` {found.how} {name_ranks(found.ranks).replace(', ', ' and ')}"


def _never_summed(differing: Sequence[Disagreement], survey: JobLayout, synced: Synced | None) -> dict[str, Any] | None:
    """Only where a placement calls them copies, or where the reference shows that they are parts of a sum."""
    axes: dict[str, list[Disagreement]] = {}
    for each in differing:
        axis = survey.axis_between(each.logical, *each.ranks)
        if (axis and not each.logical.entry.placement.startswith("plain")) or (synced and synced.adds_up(each)):
            axes.setdefault(axis or survey.outer_axis(each.logical, *each.ranks), []).append(each)
    for axis, found in axes.items():
        check = Check(OUTSIDE, message=f"{_in_words(found[0])}; copies should be equal", ranks=found[0].ranks)
        cause = syncing.never_summed([each.logical.name for each in found], axis)
        checks = {"synced": check_details(check, failed=True)}
        return {"status": "fail", "failed": ["synced"], "checks": checks, **cause_details(cause)}
    return None


def _cannot_judge(found: Sequence[Disagreement], request: Request) -> dict[str, Any]:
    more = f", and {len(found) - 1} more parameters differ" * (len(found) > 1)
    reason = (
        f"{_in_words(found[0])}{more}. Nothing explains that, so the true norm is not known. "
        + "If those ranks are different pipeline stages, pass pp_mesh. " * (request.pp_mesh is None)
        + "If they hold different shards or experts, pass facts={name: Facts(split_over=mesh)}. "
        "If they should be copies, the gradients have not been synchronised."
    )
    return {"status": "skip", "reason": reason}
