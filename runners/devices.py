"""Everything that differs between CPU and CUDA. Torch is imported inside the functions that need it."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.distributed import Store


@dataclass(frozen=True)
class Target:
    """Where ranks run."""

    device: str
    backend: str
    gpus: int = 0

    def shortfall(self, ranks: int) -> str | None:
        """Why this machine cannot run that many ranks, if it cannot."""
        if self.backend == "nccl" and ranks > self.gpus:
            return (
                f"needs {ranks} GPUs under NCCL and there are {self.gpus}; "
                "--device cuda --backend gloo lets ranks share a GPU"
            )
        return None


def choose_target(device: str | None, backend: str | None, gpus: int) -> Target:
    """Fill in the defaults. Raises ValueError for a choice that cannot work here."""
    device = device or ("cuda" if gpus or backend == "nccl" else "cpu")
    backend = backend or ("nccl" if device == "cuda" else "gloo")
    if device == "cpu" and backend == "nccl":
        raise ValueError("NCCL does not run on the CPU. Use --backend gloo, or --device cuda.")
    if device == "cuda" and not gpus:
        raise ValueError(
            "CUDA was asked for, but torch sees no GPU. Check the torch build and CUDA_VISIBLE_DEVICES, "
            "or use --device cpu --backend gloo."
        )
    return Target(device, backend, gpus if device == "cuda" else 0)


def survey() -> tuple[str, int]:
    """The torch version and the number of GPUs, without initialising CUDA."""
    import torch

    return str(torch.__version__), torch.cuda.device_count()


def can_use_cuda() -> bool:
    """In a forked child: false if the parent had already initialised CUDA."""
    import torch

    return not torch.cuda._is_in_bad_fork()


def join_group(target: Target, local_rank: int, store: "Store") -> None:
    """Bind this rank to its device and make the default process group."""
    import torch
    import torch.distributed as dist

    if target.device == "cuda":
        torch.cuda.set_device(local_rank % target.gpus)
    dist.init_process_group(
        target.backend,
        store=store,
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
        timeout=timedelta(hours=1),  # the pool keeps the deadlines
    )
