"""d9d: the string "inf", which torch takes as a norm type, raises.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm

weight = torch.nn.Parameter(torch.zeros(2))
weight.grad = torch.tensor([3.0, 4.0])

try:
    got = clip_grad_norm_distributed_(group_parameters_for_norm([weight]), 1.0, "inf", None).item()
except TypeError as error:
    got = repr(error)
print(f"rank 0: got {got}, should be 4.0", flush=True)
os._exit(got != 4)
