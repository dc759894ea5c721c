"""torch: a plain gradient beside a DTensor raises. Tensor parallelism leaves one in each module that its plan omits.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
model = nn.Sequential(nn.LayerNorm(4), nn.Linear(4, 2, bias=False))
parallelize_module(model, init_device_mesh("cpu", (2,)), {"1": ColwiseParallel()})
for weight in model.parameters():  # 16 elements in all
    weight.grad = torch.ones_like(weight)

print(f"rank {dist.get_rank()}: should be 4.0", flush=True)
norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
got = (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()
print(f"rank {dist.get_rank()}: got {got}", flush=True)
dist.barrier()
os._exit(abs(got - 4) > 1e-5)
