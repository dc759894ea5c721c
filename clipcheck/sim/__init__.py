"""Simulates GPUs under NCCL's rules. docs/gpus.md says what they show, and what they cannot.

    device           a second torch device, whose memory and arithmetic are the host's
    storages         its memory
    random           its random numbers
    autocast         its casts
    attention        its flash and flex attention
    gpu_operators    other operators that only GPUs have
    graphs           CUDA graphs, with `capturing`
    cuda             makes "cuda" mean that device
    cuda_module      stands in for `torch.cuda`
    wrappers         what DataLoader, DDP and DataParallel need of it
    missing_kernels  imports of Triton and the like
    groups           makes "nccl" name a backend that exists
    collectives      NCCL's operations and refusals
    wire             carries them over gloo

Once `install` has run, the harness and the code under test take the paths that they take on real GPUs.
Importing this package does not import torch.
"""

OLDEST_TORCH = "2.10"


class Unavailable(Exception):
    """This torch cannot simulate GPUs."""


def install(gpus: int) -> None:
    """Give this process, and those forked from it, that many GPUs, or those that CUDA_VISIBLE_DEVICES lists.

    It cannot be undone.
    """
    import torch

    from clipcheck import torch_private

    if not torch_private.supports_python_devices():
        raise Unavailable(f"it needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}")

    from clipcheck.sim import (
        attention,
        autocast,
        cuda,
        cuda_module,
        device,
        gpu_operators,
        graphs,
        groups,
        missing_kernels,
        random,
        storages,
        wrappers,
    )

    module = cuda_module.device_module(gpus)
    device.install(module)
    cuda_module.install(module)
    cuda.install()
    for part in (storages, random, autocast, attention, gpu_operators, graphs, wrappers, missing_kernels, groups):
        part.install()
