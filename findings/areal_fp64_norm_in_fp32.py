"""AReaL: the norm of fp64 gradients is rounded to fp32.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from areal.engine.fsdp_utils.grad import fsdp2_clip_grad_norm

dist.init_process_group("gloo")
due = 1 + 2**-30
weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.float64))
weight.grad = torch.full_like(weight, due)

got = fsdp2_clip_grad_norm([weight], 10.0, fsdp_group=dist.group.WORLD)
print(f"rank 0: got {got}, should be {due}", flush=True)
os._exit(abs(got - due) > 1e-15)
