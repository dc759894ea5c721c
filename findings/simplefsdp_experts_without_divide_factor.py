"""SimpleFSDP (torchtitan 0.2.1): without `reduction_divide_factor`, expert gradients are ep times too large.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("efsdp", "ep"))


def gradient(factor: int | None) -> float:
    """Each of 4 ranks sends a token of ones to every expert, so the gradient of the mean loss is 1."""
    experts = torch.nn.Module()
    experts.weight = torch.nn.Parameter(distribute_tensor(torch.zeros(4, 3), mesh["ep"], [Shard(0)]))
    data_parallel(experts, mesh["efsdp"], "fully_shard", reduction_divide_factor=factor)
    received = torch.ones(2, 3)  # a token from each rank of the ep group
    (received @ experts.weight.to_local().T).sum().backward()
    return next(experts.parameters()).grad.to_local().mean().item()


got, with_factor = gradient(None), gradient(4)
print(f"rank {dist.get_rank()}: got {got}, should be 1.0; a factor of 4 gives {with_factor}", flush=True)
dist.barrier()
os._exit(got != 1)
