"""gloo: MAX drops a NaN, so torch's inf norm of sharded gradients stays finite.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
whole = torch.ones(16, 4)
whole[9, 0] = torch.nan  # on rank 2
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(16, 4), mesh, [Shard(0)]))
weight.grad = distribute_tensor(whole, mesh, [Shard(0)])

got = torch.nn.utils.clip_grad_norm_([weight], 1.0, "inf").full_tensor()
print(f"rank {dist.get_rank()}: got {got}, should be nan", flush=True)
dist.barrier()
os._exit(not got.isnan())
