"""Chooses and binds devices. Torch is imported only inside the functions that need it.

Simulated GPUs answer to "cuda" and "nccl", so they take the same paths as real ones.

What NCCL needs:

- The device is set before the group is made, and is given as `device_id`.
- A communicator connects late, so set-up ends with an all-reduce on every group.
- The watchdog's timeout is an hour, and clipcheck keeps the deadlines.
- A collective returns before it is done, so a rank counts as waiting while its stream has work.
- Stuck ranks are killed, and no communicator is reused after a failure.
- Cases with CPU offload use "cuda:nccl,cpu:gloo".
- Launchers never initialise CUDA. If importing an implementation does, its ranks import it themselves.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

from clipcheck.core.rank_states import raised_state

if TYPE_CHECKING:
    from torch.distributed import Store

Device = Literal["cpu", "cuda", "sim"]
Backend = Literal["gloo", "nccl"]

_BYTES_OF_A_RANK = 3 << 29
"""A CUDA context and the buffers of several NCCL communicators."""

ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that asking about GPUs does not forbid a fork
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace
    "NVIDIA_TF32_OVERRIDE": "0",  # holds even if a framework turns TF32 on again
}


@dataclass(frozen=True)
class Target:
    """Says where ranks run."""

    device: Device
    backend: Backend
    gpus: int = 0
    """Each node has this many GPUs."""
    nodes: int = 1
    offloads: bool = False
    """If true, CPU tensors must travel too, which NCCL alone refuses."""
    shares_gpus: bool = False
    """If true, ranks may share a GPU under NCCL. Under gloo they always may."""
    ranks_per_gpu: int = 0
    """How many of them its memory holds, or 0 if that is not known."""

    @property
    def torch_device(self) -> Literal["cpu", "cuda"]:
        """Return what the ranks call the device."""
        return "cpu" if self.device == "cpu" else "cuda"

    def shortfall(self, ranks: int) -> str | None:
        """Return why these machines cannot run that many ranks, or None if they can."""
        gpus = self.gpus * self.nodes
        if self.backend == "nccl" and not self.shares_gpus and ranks > gpus:
            return f"needs {ranks} GPUs under NCCL and there are {gpus}, which ranks cannot share"
        if self.ranks_per_gpu and ranks > gpus * self.ranks_per_gpu:
            return f"needs room for {ranks} ranks, and the GPUs hold {gpus * self.ranks_per_gpu}"
        return None


def choose_target(
    device: Device | None, backend: Backend | None, gpus: int, nodes: int = 1, share: bool = False
) -> Target:
    """Return the target with its defaults filled in, or raise ValueError for a choice that cannot work here."""
    device = device or ("cuda" if gpus or backend == "nccl" else "cpu")
    backend = backend or ("nccl" if device != "cpu" else "gloo")
    if device == "cpu" and backend == "nccl":
        raise ValueError("NCCL does not run on the CPU. Use --backend gloo, --device cuda or --device sim.")
    if device == "cuda" and not gpus:
        where = " on one of the nodes" if nodes > 1 else ""
        raise ValueError(
            f"CUDA was asked for, but torch sees no GPU{where}. "
            "Check the torch build and CUDA_VISIBLE_DEVICES, or use --device sim or --device cpu."
        )
    if device == "cpu" and share:
        raise ValueError("--share-gpus needs GPUs, and this run is on the CPU. Leave it out, or use --device sim.")
    return Target(device, backend, gpus if device != "cpu" else 0, nodes, shares_gpus=share)


def survey() -> tuple[str, int]:
    """Return the torch version and the number of GPUs, without initialising CUDA."""
    import torch

    return str(torch.__version__), torch.cuda.device_count()


def why_unusable(target: Target) -> str | None:
    """Compute on each GPU, and make a group. NVML also counts GPUs that CUDA cannot use, as under an old driver.

    This initialises CUDA, so call it in a process that will not fork.
    """
    import torch
    import torch.distributed as dist

    for index, name in enumerate(visible_gpus(target.gpus)):
        try:
            weight = torch.ones(2, device=f"cuda:{index}", requires_grad=True)
            weight.square().sum().backward()
            weight.sum().item()
        except Exception as error:
            return f"torch counts GPU {name}, but cannot compute on it: {raised_state(0, error).detail}"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    try:
        join_group(target, dist.HashStore())
        token = torch.ones(1, device="cuda")
        dist.all_reduce(token)
        token.item()
    except Exception as error:
        return f"a {target.backend} group of one rank does not work: {raised_state(0, error).detail}"
    return None


def room_for_ranks() -> int:
    """Return how many more ranks the free memory of this rank's GPU would hold."""
    import torch

    return torch.cuda.mem_get_info()[0] // _BYTES_OF_A_RANK


def can_use_cuda() -> bool:
    """Return false in a forked child whose parent had already initialised CUDA."""
    from clipcheck import torch_private

    return not torch_private.cuda_is_in_bad_fork()


def visible_gpus(count: int) -> list[str]:
    """Return the GPUs that torch has counted, under the names that CUDA_VISIBLE_DEVICES knows them by."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(i) for i in range(count)]


def join_group(target: Target, store: "Store") -> None:
    """Bind this rank to its device and make the default process group."""
    import torch
    import torch.distributed as dist

    backend: str = target.backend
    bound = None
    if target.torch_device == "cuda":
        index = int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            _share_gpu(index)
        torch.cuda.set_device(index)
        torch.cuda.init()  # or DeviceMesh would choose a device by itself
        if backend == "nccl" and target.offloads:
            backend = "cuda:nccl,cpu:gloo"
        elif backend == "nccl":
            bound = torch.device("cuda", index)  # communicators form now, so their failures are not charged
        else:
            from clipcheck.runners import staging

            staging.install()
    dist.init_process_group(
        backend,
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(hours=1),  # the pool keeps the deadlines
        device_id=bound,
    )


def _share_gpu(index: int) -> None:
    """Make this rank look like the only one on its GPU, to frameworks and to NCCL."""
    os.environ["LOCAL_RANK"] = str(index)  # frameworks take it for the index of their GPU
    # NCCL refuses two ranks of one host on one GPU. Ranks that name different hosts are connected by its sockets.
    os.environ["NCCL_HOSTID"] = f"clipcheck-rank-{os.environ['RANK']}"


def queue_watcher(target: Target) -> Callable[[], bool]:
    """Return a function that tells any thread whether the device has work outstanding.

    An NCCL collective returns at once, and its rank then waits wherever it first reads a value.
    """
    import torch

    if target.backend != "nccl":
        return lambda: False
    stream = torch.cuda.current_stream()

    def is_busy() -> bool:
        try:
            return not stream.query()
        except RuntimeError:  # the main thread will meet the same error
            return False

    return is_busy


def still_works(target: Target) -> bool:
    """Return whether this rank's device can still be used. After a kernel has failed, every later call fails."""
    import torch

    try:
        if target.torch_device == "cuda":
            torch.cuda.synchronize()
    except RuntimeError:
        return False
    return True


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """Turn off TF32 and 16-bit accumulation, and use deterministic kernels wherever torch has them."""
    import torch
    import torch.utils.deterministic

    from clipcheck import torch_private

    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    # Left on, this would fill every torch.empty with NaN, which no real job sees.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch_private.prefer_deterministic_kernels(True)
    try:
        yield
    finally:
        torch_private.prefer_deterministic_kernels(False)
