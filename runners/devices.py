"""Choosing, leasing and binding devices. Torch is imported inside the functions that need it.

Simulated GPUs answer to "cuda" and "nccl", so they take the same paths as real ones.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from clipcheck.runners.leases import Lease

if TYPE_CHECKING:
    from torch.distributed import Store

ENVIRONMENT = {
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",  # so that asking about GPUs does not forbid a fork
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",  # cuBLAS is deterministic only with a fixed workspace
    "NVIDIA_TF32_OVERRIDE": "0",  # holds even if a framework turns TF32 on again
}


@dataclass(frozen=True)
class Target:
    """Where ranks run."""

    device: str
    """One of cpu, cuda and sim."""
    backend: str
    gpus: int = 0
    """On each node."""
    nodes: int = 1
    offloads: bool = False
    """Whether CPU tensors must travel too, which NCCL alone refuses."""
    shares_gpus: bool = False
    """Whether ranks may share a GPU under NCCL. Under gloo they always may."""

    @property
    def torch_device(self) -> str:
        """What the ranks call the device."""
        return "cpu" if self.device == "cpu" else "cuda"

    def shortfall(self, ranks: int) -> str | None:
        """Why these machines cannot run that many ranks, if they cannot."""
        if self.backend == "nccl" and not self.shares_gpus and ranks > self.gpus * self.nodes:
            return (
                f"needs {ranks} GPUs under NCCL and there are {self.gpus * self.nodes}; "
                "--share-gpus lets ranks share a GPU"
            )
        return None


def choose_target(device: str | None, backend: str | None, gpus: int, nodes: int = 1, share: bool = False) -> Target:
    """Fill in the defaults. Raises ValueError for a choice that cannot work here."""
    device = device or ("cuda" if gpus or backend == "nccl" else "cpu")
    backend = backend or ("nccl" if device != "cpu" else "gloo")
    if device == "cpu" and backend == "nccl":
        raise ValueError("NCCL does not run on the CPU. Use --backend gloo, --device cuda or --device sim.")
    if device == "cuda" and not gpus:
        raise ValueError(
            f"CUDA was asked for, but torch sees no GPU{' on one of the nodes' * (nodes > 1)}. "
            "Check the torch build and CUDA_VISIBLE_DEVICES, or use --device sim or --device cpu."
        )
    if device == "cpu" and share:
        raise ValueError("--share-gpus needs GPUs, and this run is on the CPU. Leave it out, or use --device sim.")
    return Target(device, backend, gpus if device != "cpu" else 0, nodes, shares_gpus=share)


def survey() -> tuple[str, int]:
    """The torch version and the number of GPUs, without initialising CUDA."""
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
            return f"torch counts GPU {name}, but cannot compute on it: {_first_line(error)}"
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_WORLD_SIZE="1")
    try:
        join_group(target, dist.HashStore())
        token = torch.ones(1, device="cuda")
        dist.all_reduce(token)
        token.item()
    except Exception as error:
        return f"a {target.backend} group of one rank does not work: {_first_line(error)}"
    return None


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0]


def can_use_cuda() -> bool:
    """In a forked child: false if the parent had already initialised CUDA."""
    import torch

    return not torch.cuda._is_in_bad_fork()


def visible_gpus(count: int) -> list[str]:
    """The GPUs that torch has counted, by the names that CUDA_VISIBLE_DEVICES knows them by."""
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return [name.strip() for name in listed.split(",")][:count] if listed else [str(i) for i in range(count)]


def reserve(target: Target, ranks: int, run_folder: Path) -> Lease | None:
    """Wait for GPUs, and hide all others from the ranks to come: frameworks pick a GPU by LOCAL_RANK."""
    if not target.gpus:
        return None
    folder = run_folder if target.device == "sim" else None  # each run has simulated GPUs of its own
    lease = Lease(visible_gpus(target.gpus), min(ranks, target.gpus), folder)
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(lease.devices)
    return lease


def join_group(target: Target, store: "Store") -> None:
    """Bind this rank to its device and make the default process group."""
    import torch
    import torch.distributed as dist

    backend, bound = target.backend, None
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
    """Tells any thread whether the device has work outstanding.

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


@contextmanager
def exact_arithmetic() -> Iterator[None]:
    """No TF32, no 16-bit accumulation, and deterministic kernels wherever torch has them."""
    import torch
    import torch.utils.deterministic

    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
    matmul.allow_fp16_reduced_precision_reduction = matmul.allow_bf16_reduced_precision_reduction = False
    # Left on, this would fill every torch.empty with NaN, which no real job sees.
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch._C._set_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(False)
