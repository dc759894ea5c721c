"""An audit from start to end."""

import platform
import time
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime

import msgspec
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.adapters.control import Control
from clipcheck.api import Context
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.command import job_command
from clipcheck.auditing.examination import Examination
from clipcheck.auditing.job_layout import JobLayout
from clipcheck.auditing.local_model import LocalModel
from clipcheck.auditing.loss_scaling import LossScaling
from clipcheck.auditing.prober import AuditedJob, PeersStranded
from clipcheck.auditing.request import AuditRequest, Resolved, resolve
from clipcheck.auditing.result import AuditResult
from clipcheck.auditing.saved import collecting_garbage, keep_random_state
from clipcheck.capture.given_params import LocalParam
from clipcheck.core.errors import InputError
from clipcheck.core.norms import norm_label
from clipcheck.core.results import ImplRecord, Run
from clipcheck.core.version import __version__
from clipcheck.reports.from_outcome import CaseInfo, to_result
from clipcheck.runners.introspection import backend_name


def run_audit(request: AuditRequest) -> AuditResult:
    """Audit the clip on this rank, together with all the others."""
    # Random state is kept from the start, since loading a clip by its name runs its module. The audit's many small
    # records would have the garbage collector walk the job's whole heap, to no purpose.
    with keep_random_state(), collecting_garbage(False) as collects_garbage:
        return _run(request, collects_garbage)


def _run(request: AuditRequest, collects_garbage: bool) -> AuditResult:
    start, channel = time.perf_counter(), Channel()
    resolved = resolve(request, channel)
    found, mesh = resolved.found, request.mesh
    if mesh is None:
        mesh = _largest_mesh(param for param in found.params if not param.facts.expert)
    layout = JobLayout(channel, found.params, mesh, request.pp_mesh)
    if not any(param.live for param in layout.params):
        raise InputError("clipcheck.audit: no parameter has a gradient. Call it after backward(), before zero_grad().")
    context = Context(
        layout=dict(layout.grid),
        device=_device_type(mesh, found.params),
        mesh=mesh,
        expert_mesh=_largest_mesh(param for param in found.params if param.facts.expert),
        pp_mesh=request.pp_mesh,
        facts=found.facts,
        audited=True,
        model_parts=found.model_parts,
    )
    model = LocalModel(layout.local_params, list(found.facts), [*found.fsdp1_units, request.clip])
    scaling = LossScaling(resolved.scaler, found.facts)
    clipper = Control() if resolved.clipper is None else resolved.clipper  # without a clip, only its epsilon is read
    timeout = float(request.timeout)
    job = AuditedJob(
        channel, layout.params, model, scaling, clipper, context, request.norm_type, timeout, collects_garbage
    )
    examination = Examination(request, resolved, layout, job)
    try:
        with scaling.watching():
            outcome = examination.run()
    except PeersStranded as error:
        raise RuntimeError(str(error)) from error.__cause__
    finally:
        model.close()
    result = to_result(_describe_case(request, resolved, layout), outcome, time.perf_counter() - start)
    result = msgspec.structs.replace(result, params=examination.figures(), advice=[*examination.notes, *result.advice])
    return AuditResult(_describe_run(resolved, context.device), result, examination.norm, channel.rank)


def _largest_mesh(params: Iterable[LocalParam]) -> DeviceMesh | None:
    meshes = {id(mesh): mesh for param in params for mesh in param.meshes}
    return max(meshes.values(), key=lambda mesh: (mesh.size(), mesh.ndim), default=None)


def _device_type(mesh: DeviceMesh | None, params: Sequence[LocalParam]) -> str:
    if mesh is not None:
        return mesh.device_type
    if params:
        return params[0].parameter.device.type
    return "cuda" if torch.cuda.is_initialized() else "cpu"


def _describe_case(request: AuditRequest, resolved: Resolved, layout: JobLayout) -> CaseInfo:
    axes, norm = "-".join(f"{axis}{size}" for axis, size in layout.grid), norm_label(float(request.norm_type))
    dtype = "+".join(sorted({param.dtype for param in layout.params if param.live}))
    mesh = layout.grid if layout.is_in_rank_order else ()
    return CaseInfo(f"audit/{axes}/L{norm}/{dtype}", resolved.clip_name, "audit", axes, norm, dtype, mesh)


def _describe_run(resolved: Resolved, device: str) -> Run:
    clipper, declared = resolved.clipper, ImplRecord()
    if clipper is not None:
        declared = ImplRecord(eps=float(clipper.eps), package=clipper.package, shim=clipper.shim)
    return Run(
        versions={"clipcheck": __version__, "torch": str(torch.__version__), "python": platform.python_version()},
        device=device,
        backend=backend_name() if dist.is_initialized() else "no backend",
        command=job_command(),
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        impls={resolved.clip_name: declared},
        rerun=(),
    )
