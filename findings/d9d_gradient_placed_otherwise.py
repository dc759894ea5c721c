"""d9d: it reads the weight's placements, so a sharded gradient of a replicated weight is never reduced.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
rank = dist.get_rank()
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Replicate()]))
weight.grad = DTensor.from_local(torch.tensor([3.0 + rank]), mesh, [Shard(0)])

got = clip_grad_norm_distributed_(group_parameters_for_norm([weight]), 1.0, 2.0, None).item()
print(f"rank {rank}: got {got}, should be 5.0", flush=True)
dist.barrier()
os._exit(got != 5)
