"""torch: a rank whose shard is empty raises on the inf norm.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(3, 4), mesh, [Shard(0)]))
weight.grad = distribute_tensor(torch.ones(3, 4), mesh, [Shard(0)])

print("should be 1.0", flush=True)
print(f"rank {dist.get_rank()}: got {torch.nn.utils.clip_grad_norm_([weight], 1.0, 'inf').full_tensor()}", flush=True)
dist.barrier()
os._exit(0)
