"""Simulates GPUs under NCCL's rules. docs/sim.md says what they show, and what they cannot.

    device       a second torch device, whose memory and arithmetic are the host's
    cuda         makes "cuda" and `torch.cuda` mean that device
    groups       makes "nccl" name a backend that exists
    collectives  NCCL's operations and refusals
    wire         carries them over gloo

Once `install` has run, the harness and the code under test take the paths that they take on real GPUs.
Importing this package does not import torch.
"""

import os

OLDEST_TORCH = "2.10"


class Unavailable(Exception):
    """This torch cannot simulate GPUs."""


def install(gpus: int) -> None:
    """Give this process, and those forked from it, that many GPUs. It cannot be undone."""
    import torch

    from clipcheck import torch_private

    if not torch_private.supports_python_devices():
        raise Unavailable(f"it needs torch {OLDEST_TORCH} or later, and this is {torch.__version__}")
    # CUDA knows no device by these names, so they also hide any real GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(f"sim{index}" for index in range(gpus))

    from clipcheck.sim import cuda, device, groups

    device.install(cuda.device_module())
    cuda.install()
    groups.install()
