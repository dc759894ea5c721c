"""d9d: it raises a bf16 norm to the power p, and on the CPU torch rounds p and 1/p to bf16 for that.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm

dist.init_process_group("gloo")
weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.bfloat16))
weight.grad = torch.tensor([2.0**30], dtype=torch.bfloat16)

right = torch.nn.utils.get_total_norm([weight.grad], 3.0).item() / 2**30
got = clip_grad_norm_distributed_(group_parameters_for_norm([weight]), 1.0, 3.0, None).item() / 2**30
print(f"rank 0: got {got} × 2^30, should be {right} × 2^30", flush=True)
os._exit(abs(got / right - 1) > 0.02)
