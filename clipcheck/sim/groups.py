"""Makes "nccl" name a backend that exists. torch builds its groups as usual, and gloo carries their messages.

Such a group has no backend for the CPU, so torch itself refuses CPU tensors on it, in the words that it uses
under NCCL.
"""

import functools
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from clipcheck import torch_private
from clipcheck.core.rank_states import NotSimulated
from clipcheck.runners import staging
from clipcheck.sim import collectives, device
from clipcheck.sim.capturing import Capture, tensors_in
from clipcheck.sim.device import KEY, NAME
from clipcheck.sim.wire import Wire

_wires: dict[Any, Wire] = {}
"""Each gloo backend that stands in for NCCL has one wire."""


def _make_backend(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    backend = dist.ProcessGroupGloo(store, rank, size, timeout)
    _wires[backend] = Wire(backend)
    return backend


class _Options:
    """Takes whatever is set on NCCL's options. Only the timeout has an effect."""

    def __init__(self, is_high_priority_stream: bool = False) -> None:
        self._timeout = timedelta(minutes=10)
        self.config = type("Config", (), {})()


class _StandsInForNccl(type):
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, dist.ProcessGroupGloo) and instance in _wires


class _ProcessGroupNCCL(metaclass=_StandsInForNccl):
    """torch up to 2.13 makes the backend by calling this class. Frameworks use it for its options."""

    Options = _Options

    def __new__(cls, store: dist.Store, rank: int, size: int, options: _Options) -> Any:
        return _make_backend(store, rank, size, torch_private.backend_timeout(options))


def _split_group(parent_pg: Any = None, split_ranks: Any = None, timeout: Any = None, **options: Any) -> Any:
    """NCCL makes these groups faster by splitting a communicator, and they are the same groups."""
    parent = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
    group = None
    for ranks in split_ranks:
        members = [parent[rank] for rank in ranks]
        if dist.get_rank() in members:
            group = dist.new_group(members, timeout, use_local_synchronization=True)
    return group


@functools.cache
def _wire_of(group: dist.ProcessGroup) -> Wire | None:
    """Return the group's wire, or None if the group was not made with NCCL."""
    return _wires.get(torch_private.backend_for(group, torch.device(NAME)))


def _captured(capture: Capture, request: staging.OperatorCall) -> dist.Work:
    if request.name in staging.POINT_TO_POINT or not _wire_of(request.group):
        raise NotSimulated("a CUDA graph with sends and receives, or with gloo's collectives, is not simulated")
    with capture.paused():
        kept = staging.OperatorCall(request.name, torch_private.map_tensors(device.alias, request.args))
        capture.keep(tensors_in(kept.args))
        capture.work.append(lambda: _communicate(kept))
        return _communicate(request)


def _communicate(request: staging.OperatorCall) -> dist.Work:
    if Capture.current is not None:
        return _captured(Capture.current, request)
    wire = _wire_of(request.group)
    return collectives.run(request, wire) if wire else staging.through_host(request)


def _count_as_nccl_does() -> None:
    """One collective is one or two of gloo's, so its sequence numbers would not do."""
    group: Any = dist.ProcessGroup
    real = group._get_sequence_number_for_group

    def count(self: Any) -> int:
        wire = _wire_of(self)
        return wire.collectives if wire else real(self)

    group._get_sequence_number_for_group = count


def _allow_coalescing() -> None:
    """NCCL can batch calls, and give one work for them all. gloo cannot."""
    group: Any = dist.ProcessGroup
    group._start_coalescing = lambda self, device: None
    group._end_coalescing = lambda self, device: staging.Pending.all_so_far()


def install() -> None:
    """Make torch build a simulated group wherever it is asked for "nccl"."""
    for module in (dist, distributed_c10d):
        vars(module).update(ProcessGroupNCCL=_ProcessGroupNCCL, is_nccl_available=lambda: True)
    for module in (dist, distributed_c10d, dist.device_mesh):
        vars(module).update(split_group=_split_group)
    vars(distributed_c10d).update(_get_split_source=lambda *args: None)
    torch_private.register_as_nccl(_make_backend)
    dist.Backend.default_device_backend_map[NAME] = "nccl"
    staging.replace_kernels(KEY, _communicate)
    collectives.watch_premul_factors()
    _count_as_nccl_does()
    _allow_coalescing()
