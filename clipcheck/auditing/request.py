"""Checks the arguments of `clipcheck.audit`. Bad input on one rank raises on all, so that none is left waiting."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from clipcheck import subjects
from clipcheck.api import Clipper, Facts
from clipcheck.auditing.channel import Channel
from clipcheck.auditing.local_params import LocalParam, find_params
from clipcheck.auditing.names import unwrapped_name
from clipcheck.auditing.synced import find_counterparts
from clipcheck.core.errors import InputError, suggest
from clipcheck.core.text import name_ranks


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


class Resolved(NamedTuple):
    """What the arguments name on this rank."""

    clip_name: str
    clipper: Clipper
    params: Sequence[LocalParam]
    counterparts: Mapping[LocalParam, Tensor] | None
    """The reference's parameters, if there is a reference."""


class _Settings(NamedTuple):
    """What must be the same on every rank."""

    max_norm: float
    p: float
    rtol: float | None
    has_reference: bool


def resolve(request: Request, channel: Channel) -> Resolved:
    """Return what the arguments name, or raise `InputError` on every rank. This is a collective."""
    try:
        _check_numbers(request)
        _check_meshes(request)
        name, clipper = _load_clipper(request.clip)
        params = find_params(request.model, request.facts)
        counterparts = None if request.reference is None else find_counterparts(request.reference, params)
    except InputError as error:
        _raise_together(channel, str(error))
        raise
    _raise_together(channel, "")
    rtol = None if request.rtol is None else float(request.rtol)
    settings = _Settings(float(request.max_norm), float(request.norm_type), rtol, counterparts is not None)
    if len(set(channel.gather(settings, _Settings))) > 1:
        raise InputError(
            "clipcheck.audit: give every rank the same max_norm, norm_type and rtol, and a reference or none."
        )
    _check_fact_names(channel, request.facts, params)
    return Resolved(channel.gather(name, str)[0], clipper, params, counterparts)


def _raise_together(channel: Channel, problem: str) -> None:
    problems = channel.gather(problem, str)
    if ranks := [rank for rank, own in enumerate(problems) if own]:
        where = f" on {name_ranks(ranks)}" if len(ranks) < len(problems) else ""
        raise InputError(f"clipcheck.audit{where}: {problems[ranks[0]]}")


def _check_numbers(request: Request) -> None:
    for name, lowest in (("max_norm", 0), ("norm_type", 1), ("rtol", 0), ("timeout", 0.001)):
        value = getattr(request, name)
        if name == "rtol" and value is None:
            continue
        try:
            is_valid = float(value) >= lowest
        except (TypeError, ValueError):
            is_valid = False
        if not is_valid:
            raise InputError(f"{name} is {value!r}. Give a number from {lowest} up.")


def _check_meshes(request: Request) -> None:
    if request.pp_mesh is not None and not (isinstance(request.pp_mesh, DeviceMesh) and request.pp_mesh.ndim == 1):
        raise InputError('pp_mesh should be a 1D DeviceMesh, such as mesh["pp"].')
    if not isinstance(request.mesh, DeviceMesh | None):
        raise InputError("mesh should be the DeviceMesh of this stage's ranks.")


def _load_clipper(clip: Any) -> tuple[str, Clipper]:
    try:
        loaded = subjects.load(subjects.resolve([clip])[0]) if isinstance(clip, str) else subjects.adapt(clip)
    except InputError as error:
        raise InputError(f"clip: {str(error).removeprefix('--impl ')}") from error
    if loaded.kind == "trainer":
        raise InputError("clip is a Trainer, which owns a whole step. Pass a function or a Clipper.")
    if isinstance(clip, str):
        return clip, loaded.make()
    function = getattr(clip, "func", clip)
    return getattr(function, "__name__", type(function).__name__), loaded.make()


def _check_fact_names(channel: Channel, facts: Mapping[Any, Facts], params: Sequence[LocalParam]) -> None:
    keys = [key for key in facts if isinstance(key, str)]
    if not any(channel.gather(bool(keys), bool)):
        return
    names = {name for own in channel.gather([param.name for param in params], list[str]) for name in own}
    problem = ""
    if unknown := [key for key in keys if unwrapped_name(key) not in names]:
        problem = f"facts names {unknown[0]!r}, which no rank has.{suggest(unknown[0], names) or ' Check it.'}"
    _raise_together(channel, problem)
