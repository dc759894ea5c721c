"""Runs collectives on GPU tensors over gloo, by way of the host.

gloo has no CUDA form of several collectives, nor of send and recv. So the kernels of c10d's operators, which
`torch.distributed`, DTensor, FSDP and DDP all pass through, are replaced by one that copies to the host, runs
gloo's CPU form there, and copies back.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from clipcheck import torch_private

POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_libraries: list[torch.library.Library] = []
"""A library's kernels last only as long as it does."""


class OperatorCall:
    """Holds one call of a c10d operator. Its first argument holds the tensors that it writes."""

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name = name
        self.operator = getattr(torch.ops.c10d, name).default
        self.args = args
        self.schema = torch_private.schema(self.operator)
        self.named = dict(zip((argument.name for argument in self.schema.arguments), args, strict=False))
        self.group = dist.ProcessGroup.unbox(self.named["process_group"])


Kernel = Callable[[OperatorCall], dist.Work]


class Pending(dist.Work):
    """Stands for a transfer that has been posted, and is completed by the first `wait`."""

    _alive: set["Pending"] = set()
    """C++ can call these methods only while the Python object lives."""

    def __init__(self, complete: Callable[[], object]) -> None:
        super().__init__()
        self._complete = complete
        self._alive.add(self)

    def wait(self, timeout: Any = None) -> bool:
        """Complete the transfer if it is still open, and return true."""
        if self in self._alive:
            self._complete()
            self._alive.remove(self)
        return True

    is_completed = wait

    @classmethod
    def all_so_far(cls) -> "Pending":
        """Return one work that completes every transfer that is still open."""
        works = list(cls._alive)
        return cls(lambda: [work.wait() for work in works])


def finished(request: OperatorCall) -> dist.Work:
    """Return a completed work. Its future holds the written tensors, since DDP reads its result there."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(torch_private.tree_leaves(request.args[0]))
    return torch_private.work_from_future(future)


def through_host(request: OperatorCall) -> dist.Work:
    """Run the request on CPU copies. A collective is complete on return, and a send or a receive after `wait`."""
    copies = torch_private.map_tensors(lambda tensor: tensor.data.cpu().contiguous(), request.args)
    result = request.operator(*copies)
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

    def complete() -> None:
        work.wait()
        if request.name != "send":
            written = torch_private.tree_leaves(request.args[0])
            for tensor, copy in zip(written, torch_private.tree_leaves(copies[0]), strict=True):
                tensor.data.copy_(copy)

    if request.name in POINT_TO_POINT:
        return Pending(complete)
    complete()
    return finished(request)


def install() -> None:
    """Stage every collective through the host, in a rank that has GPU tensors and a gloo default group."""
    replace_kernels(torch_private.dispatch_key(torch.device("cuda").type), through_host)

    def new_gloo_group(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") == "cpu:gloo,cuda:nccl":
            kwargs["backend"] = "gloo"
        return dist.new_group(*args, **kwargs)

    # Up to torch 2.10, a mesh axis of all ranks is given NCCL as well, which cannot work on a shared GPU.
    vars(dist.device_mesh).update(new_group=new_gloo_group)


def replace_kernels(dispatch_key: str, kernel: Kernel) -> None:
    """Send every communication of that device's tensors to `kernel`."""

    def call(name: str, *args: Any) -> Any:
        request = OperatorCall(name, args)
        with torch_private.without_torch_function():
            work = kernel(request).boxed()
        return (args[0], work) if len(request.schema.returns) == 2 else work

    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        for name in torch_private.COMMUNICATING_OPERATORS:
            library.impl(name, functools.partial(call, name), dispatch_key, allow_override=True)
