"""torch: DTensor takes the p-th root of the shards' sum in bf16, and on the CPU 1/p is rounded to bf16 for that.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo")
whole = torch.tensor([2.0**30, 0.0], dtype=torch.bfloat16)
sharded = distribute_tensor(whole, init_device_mesh("cpu", (2,)), [Shard(0)])

right = torch.nn.utils.get_total_norm([whole], 3.0).item() / 2**30
got = torch.nn.utils.get_total_norm([sharded], 3.0).full_tensor().item() / 2**30
print(f"rank {dist.get_rank()}: got {got} × 2^30, should be {right} × 2^30", flush=True)
dist.barrier()
os._exit(abs(got / right - 1) > 0.02)
