"""AReaL: a rank whose shard is empty raises on the inf norm.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import math
import os

import torch
import torch.distributed as dist
from areal.engine.fsdp_utils.grad import fsdp2_clip_grad_norm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
mesh = init_device_mesh("cpu", (2,))
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(1, 4), mesh, [Shard(0)]))
weight.grad = torch.full_like(weight, 7.0)

print(f"rank {dist.get_rank()}: should be 7.0", flush=True)
got = fsdp2_clip_grad_norm([weight], 1.0, fsdp_group=mesh.get_group(), norm_type=math.inf)
print(f"rank {dist.get_rank()}: got {got}", flush=True)
dist.barrier()
os._exit(got != 7)
