"""`clipcheck.audit`: the suite's checks inside a user's own job. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from clipcheck.api import Facts
from clipcheck.auditing.result import AuditResult

if TYPE_CHECKING:
    from torch.amp import GradScaler
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["AuditResult", "audit"]


def audit(
    model: Any,
    clip: Any = None,
    max_norm: float = 1.0,
    norm_type: float | str = 2.0,
    pp_mesh: DeviceMesh | None = None,
    *,
    facts: Mapping[Any, Facts] | None = None,
    mesh: DeviceMesh | None = None,
    reference: Any = None,
    rtol: float | None = None,
    timeout: float = 60.0,
    scaler: GradScaler | None = None,
) -> AuditResult:
    """Run `clip` on the model's gradients, judge what it did, and put everything back.

    Call it on every rank, after `backward()` and before clipping. Every rank gets the same result.

    Args:
        model: a module, a list of this rank's pipeline parts, or named parameters.
        clip: a function `fn(parameters, max_norm, norm_type)`, a `Clipper`, a name that `--impl` takes, or FSDP1's
            `model.clip_grad_norm_`. With a reference it may be left out, and only the gradients are judged.
        pp_mesh: the 1D mesh of the pipeline, if there is one.
        facts: for the parameters that need them, by name or by the parameter itself.
        mesh: this stage's ranks with named axes. The default is the largest mesh that a parameter is on.
        reference: an unsharded copy of the model, after `backward()` on the same global batch.
        rtol: how far a gradient may be from the reference's. The default goes by the precision of the job.
        timeout: how many seconds a rank on which `clip` raised waits for the others.
        scaler: the GradScaler that scaled the loss. The gradients may have been unscaled, or not yet.

    Raises:
        ValueError: on every rank, if an argument cannot be used on any.
        RuntimeError: if `clip` raised on this rank, and left others waiting in a collective.
    """
    from clipcheck.auditing.procedure import run_audit
    from clipcheck.auditing.request import AuditRequest

    facts = {} if facts is None else facts
    return run_audit(
        AuditRequest(model, clip, max_norm, norm_type, pp_mesh, facts, mesh, reference, rtol, timeout, scaler)
    )
