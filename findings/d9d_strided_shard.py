"""d9d: a strided shard is taken for a replica, so a column-parallel layer under FSDP is counted only in part.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("fsdp", "tp"))
layer = parallelize_module(torch.nn.Linear(8, 8, bias=False), mesh["tp"], ColwiseParallel())
fully_shard(layer, mesh=mesh["fsdp"])
layer(torch.ones(1, 8)).sum().backward()

got = clip_grad_norm_distributed_(group_parameters_for_norm(layer.parameters()), 1.0, 2.0, None).item()
print(f"rank {dist.get_rank()}: got {got} for {layer.weight.placements}, should be 8.0", flush=True)
dist.barrier()
os._exit(got != 8)
