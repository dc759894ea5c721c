"""torch 2.9: `.item()` of the L2 norm gives the norm of the local shard.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(16, 4), mesh, [Shard(0)]))
weight.grad = distribute_tensor(torch.ones(16, 4), mesh, [Shard(0)])

logged = torch.nn.utils.clip_grad_norm_([weight], 1.0).item()
print(f"rank {dist.get_rank()}: got {logged}, should be 8.0", flush=True)
dist.barrier()
os._exit(logged != 8)
