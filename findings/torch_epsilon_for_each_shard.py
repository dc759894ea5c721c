"""torch 2.9: epsilon is added to each shard's norm before they are combined, so 4 shards make it 2e-6.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(4), mesh, [Shard(0)]))
weight.grad = distribute_tensor(torch.full((4,), 5e-7), mesh, [Shard(0)])  # the norm is 1e-6

torch.nn.utils.clip_grad_norm_([weight], 1e-6)
got = weight.grad.to_local().item() / 5e-7
print(f"rank {dist.get_rank()}: scaled by {got:.4f}, should be 0.5", flush=True)
dist.barrier()
os._exit(abs(got - 0.5) > 1e-3)
