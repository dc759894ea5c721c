"""Collectives on GPU tensors over gloo, by way of the host.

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
from torch import Tensor
from torch._C._distributed_c10d import _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

POINT_TO_POINT = ("send", "recv_", "recv_any_source_")

_libraries: list[torch.library.Library] = []
"""A library's kernels last only as long as it does."""


class Request:
    """One call of a c10d operator. Its first argument holds the tensors that it writes."""

    def __init__(self, name: str, args: tuple[Any, ...]) -> None:
        self.name = name
        self.operator = getattr(torch.ops.c10d, name).default
        self.args = args
        self.named = dict(zip((argument.name for argument in self.operator._schema.arguments), args, strict=False))
        self.group = dist.ProcessGroup.unbox(self.named["process_group"])


Kernel = Callable[[Request], dist.Work]


class Pending(dist.Work):
    """A transfer that has been posted, and is completed by the first `wait`."""

    _alive: set["Pending"] = set()
    """C++ can call these methods only while the Python object lives."""

    def __init__(self, complete: Callable[[], object]) -> None:
        super().__init__()
        self._complete = complete
        self._alive.add(self)

    def wait(self, timeout: Any = None) -> bool:
        if self in self._alive:
            self._complete()
            self._alive.remove(self)
        return True

    is_completed = wait

    @classmethod
    def all_so_far(cls) -> "Pending":
        """One work that completes every transfer that is still open."""
        works = list(cls._alive)
        return cls(lambda: [work.wait() for work in works])


def finished(request: Request) -> dist.Work:
    """DDP reads its result from the work's future."""
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(tree_leaves(request.args[0]))
    return _create_work_from_future(future)


def through_host(request: Request) -> dist.Work:
    """A collective is complete when this returns. A send or a receive is complete after `wait`."""
    copies = tree_map_only(Tensor, lambda tensor: tensor.data.cpu().contiguous(), request.args)
    result = request.operator(*copies)
    work = dist.Work.unbox(result[-1] if isinstance(result, tuple) else result)

    def complete() -> None:
        work.wait()
        if request.name != "send":
            for tensor, copy in zip(tree_leaves(request.args[0]), tree_leaves(copies[0]), strict=True):
                tensor.data.copy_(copy)

    if request.name in POINT_TO_POINT:
        return Pending(complete)
    complete()
    return finished(request)


def install() -> None:
    """In a rank whose default group is gloo's, and whose tensors are on a GPU."""
    replace_kernels(torch._C._dispatch_key_for_device(torch.device("cuda").type), through_host)

    def new_gloo_group(*args: Any, **kwargs: Any) -> Any:
        if kwargs.get("backend") == "cpu:gloo,cuda:nccl":
            kwargs["backend"] = "gloo"
        return dist.new_group(*args, **kwargs)

    # Up to torch 2.10, a mesh axis of all ranks is given NCCL as well, which cannot work on a shared GPU.
    vars(dist.device_mesh).update(new_group=new_gloo_group)


def replace_kernels(dispatch_key: str, kernel: Kernel) -> None:
    """Send every communication of that device's tensors to `kernel`."""

    def call(name: str, *args: Any) -> Any:
        request = Request(name, args)
        with torch._C.DisableTorchFunction():
            work = kernel(request).boxed()
        return (args[0], work) if len(request.operator._schema.returns) == 2 else work

    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings(action="ignore"):  # torch warns of each kernel that is replaced
        for name in _communicating_operators():
            library.impl(name, functools.partial(call, name), dispatch_key, allow_override=True)


def _communicating_operators() -> list[str]:
    schemas = (schema for schema in torch._C._jit_get_all_schemas() if schema.name.startswith("c10d::"))
    return [
        schema.name.removeprefix("c10d::")
        for schema in schemas
        if schema.returns and str(schema.returns[-1].type).endswith(".Work")
    ]
