"""torch: a Partial gradient is summed into shards, some of them empty, on which the inf norm raises.

torchrun --nproc-per-node 6 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
mesh = init_device_mesh("cpu", (3, 2))
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(24, 4), mesh, [Replicate(), Shard(0)]))
weight.grad = DTensor.from_local(torch.ones(24, 4), mesh, [Partial(), Shard(0)])  # no rank's part is empty

print(f"rank {dist.get_rank()}: should be 3.0", flush=True)
got = torch.nn.utils.clip_grad_norm_([weight], 1.0, "inf").full_tensor().item()
print(f"rank {dist.get_rank()}: got {got}", flush=True)
dist.barrier()
os._exit(got != 3)
