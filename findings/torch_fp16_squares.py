"""torch: the L2 norm of sharded fp16 gradients overflows above 256, where one device is right.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
whole = torch.full((8, 4), 100.0, dtype=torch.float16)
weight = torch.nn.Parameter(distribute_tensor(torch.zeros_like(whole), mesh, [Shard(0)]))
weight.grad = distribute_tensor(whole.clone(), mesh, [Shard(0)])

got, due = torch.nn.utils.clip_grad_norm_([weight], 1.0).full_tensor().item(), whole.norm().item()
print(f"rank {dist.get_rank()}: got {got}, should be {due}", flush=True)
dist.barrier()
os._exit(got != due)
