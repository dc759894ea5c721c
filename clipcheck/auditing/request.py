"""Checks the arguments of `clipcheck.audit`. Bad input on one rank raises on all, so that none is left waiting."""

import inspect
import math
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.amp import GradScaler
from torch.distributed.device_mesh import DeviceMesh

from clipcheck import subjects
from clipcheck.api import Clipper, Facts
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.inner_products import find_counterparts
from clipcheck.capture.given_params import LocalParam, ModelContents, find_params
from clipcheck.capture.names import unwrapped_name
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.text import name_ranks
from clipcheck.torch_private import has_scaled

_NO_CLIP = "no clip"


class AuditRequest(NamedTuple):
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
    scaler: GradScaler | None


class Resolved(NamedTuple):
    """What the arguments name on this rank."""

    clip_name: str
    clipper: Clipper | None
    found: ModelContents
    scaler: GradScaler | None
    """None if it is disabled, too."""
    counterparts: Mapping[LocalParam, Tensor] | None
    """The reference's parameters, if there is a reference."""


class _Settings(NamedTuple):
    """What must be the same on every rank."""

    max_norm: float
    p: float
    rtol: float | None
    has_reference: bool
    has_clip: bool
    loss_scale: float | None


def resolve(request: AuditRequest, channel: Channel) -> Resolved:
    """Return what the arguments name, or raise `InputError` on every rank. This is a collective."""
    try:
        _check_numbers(request)
        _check_meshes(request)
        scaler = _enabled_scaler(request.scaler)
        if request.clip is None and request.reference is None:
            raise InputError("there is nothing to judge. Give a clip, a reference, or both.")
        name, clipper = (_NO_CLIP, None) if request.clip is None else _load_clipper(request.clip)
        found = find_params(request.model, request.facts)
        counterparts = None if request.reference is None else find_counterparts(request.reference, found.params)
    except InputError as error:
        _raise_together(channel, str(error))
        raise
    _raise_together(channel, "")
    rtol = None if request.rtol is None else float(request.rtol)
    settings = _Settings(
        float(request.max_norm),
        float(request.norm_type),
        rtol,
        counterparts is not None,
        clipper is not None,
        None if scaler is None else scaler.get_scale(),
    )
    of_rank = channel.gather(settings, _Settings)
    if len({given._replace(loss_scale=None) for given in of_rank}) > 1:
        raise InputError(
            "clipcheck.audit: give every rank the same max_norm, norm_type and rtol, a reference or none, "
            "and a clip or none."
        )
    if len(set(of_rank)) > 1:
        raise InputError(
            "clipcheck.audit: the ranks do not have the same loss scale. Give each its scaler, and one that shares "
            "overflows between ranks, such as ShardedGradScaler."
        )
    _check_fact_names(channel, request.facts, found.names)
    return Resolved(channel.gather(name, str)[0], clipper, found, scaler, counterparts)


def _raise_together(channel: Channel, problem: str) -> None:
    problems = channel.gather(problem, str)
    if ranks := [rank for rank, text in enumerate(problems) if text]:
        where = f" on {name_ranks(ranks)}" if len(ranks) < len(problems) else ""
        raise InputError(f"clipcheck.audit{where}: {problems[ranks[0]]}")


def _check_numbers(request: AuditRequest) -> None:
    rules: list[tuple[str, str, Callable[[float], bool]]] = [
        ("max_norm", "from 0 up", lambda number: number >= 0),
        ("norm_type", "from 1 up", lambda number: number >= 1),
        ("rtol", "from 0 to below 1", lambda number: 0 <= number < 1),
        ("timeout", "of seconds from 0.001 up", lambda number: number >= 0.001),
    ]
    for name, words, holds in rules:
        value = getattr(request, name)
        if name == "rtol" and value is None:
            continue
        try:
            # torch takes "inf" for a norm, and no text for max_norm.
            is_valid = holds(float(value)) and not (name == "max_norm" and isinstance(value, str | bytes))
        except (TypeError, ValueError, RuntimeError, OverflowError):
            is_valid = False
        if not is_valid:
            raise InputError(f"{name} is {value!r}. Give a number {words}.")


def _enabled_scaler(scaler: Any) -> GradScaler | None:
    if not isinstance(scaler, GradScaler | None):
        raise InputError(f"scaler is a {type(scaler).__name__}. Give a torch.amp.GradScaler, or one of its subclasses.")
    if scaler is None or not scaler.is_enabled():
        return None
    if not has_scaled(scaler):
        raise InputError(
            "the scaler has not scaled a loss. Give the one that did, after scaler.scale(loss).backward()."
        )
    if not 0 < scaler.get_scale() < math.inf:
        raise InputError(f"the loss scale is {scaler.get_scale()}, so no gradient can be read. Audit an earlier step.")
    return scaler


def _check_meshes(request: AuditRequest) -> None:
    if request.pp_mesh is not None and not (isinstance(request.pp_mesh, DeviceMesh) and request.pp_mesh.ndim == 1):
        raise InputError('pp_mesh should be a 1D DeviceMesh, such as mesh["pp"].')
    if not isinstance(request.mesh, DeviceMesh | None):
        raise InputError("mesh should be the DeviceMesh of this stage's ranks.")


def _load_clipper(clip: Any) -> tuple[str, Clipper]:
    try:
        if isinstance(clip, str):
            (subject,) = subjects.resolve([clip])
            if subject.needs_cuda and not torch.cuda.is_available():
                raise InputError(
                    f"{clip} is written for CUDA, and this job has no GPU. "
                    "Put its model on simulated GPUs, with `torchrun ... -m clipcheck.sim script.py`."
                )
            loaded = subjects.load(subject)
        else:
            loaded = subjects.adapt(_taking_parameters(clip))
        if loaded.kind == "trainer":
            raise InputError("it is a Trainer, which owns a whole step. Pass a function or a Clipper.")
        clipper = loaded.make()
        float(clipper.eps)
    except InputError as error:
        raise InputError(f"clip: {str(error).removeprefix('--impl ')}") from error
    except Exception as error:  # loading runs the user's code
        cause = traceback.format_exception_only(error)[-1].strip()
        raise InputError(f"clip: {clip!r} could not be loaded: {cause}. Check it, or pass the function.") from error
    if isinstance(clip, str):
        return clip, clipper
    function = getattr(clip, "func", clip)
    return getattr(function, "__name__", type(function).__name__), clipper


def _taking_parameters(clip: Any) -> Any:
    """Present a method that knows its own parameters, such as FSDP1's `clip_grad_norm_`, as a bare function."""
    if inspect.ismethod(clip) and list(inspect.signature(clip).parameters)[:2] == ["max_norm", "norm_type"]:
        return lambda parameters, max_norm, norm_type: clip(max_norm=max_norm, norm_type=norm_type)
    return clip


def _check_fact_names(channel: Channel, facts: Mapping[Any, Facts], own_names: Sequence[str]) -> None:
    keys = [key for key in facts if isinstance(key, str)]
    if not any(channel.gather(bool(keys), bool)):
        return
    names = {name for of_rank in channel.gather(own_names, list[str]) for name in of_rank}
    problem = ""
    if unknown := [key for key in keys if unwrapped_name(key) not in names]:
        problem = f"facts names {unknown[0]!r}, which no rank has.{suggest(unknown[0], names) or ' Check it.'}"
    _raise_together(channel, problem)
