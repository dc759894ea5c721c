"""torch FSDP1: `clip_grad_norm_` raises on sharded float64 gradients.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

dist.init_process_group("gloo")
model = FullyShardedDataParallel(torch.nn.Linear(4, 1, bias=False).double(), device_id=torch.device("cpu"))
model(torch.ones(4).double()).sum().backward()

print("should be 2.0", flush=True)
print(f"rank {dist.get_rank()}: got {model.clip_grad_norm_(100.0).item()}", flush=True)
dist.barrier()
os._exit(0)
