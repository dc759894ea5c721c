"""d9d: a max_norm of 0 is taken for None, the only value that is documented to turn clipping off.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
from d9d.internals.grad_norm import clip_grad_norm_distributed_, group_parameters_for_norm

weight = torch.nn.Parameter(torch.zeros(2))
weight.grad = torch.tensor([3.0, 4.0])

clip_grad_norm_distributed_(group_parameters_for_norm([weight]), 0.0, 2.0, None)
got = weight.grad.norm().item()
print(f"rank 0: got a norm of {got} after the clip, should be 0.0", flush=True)
os._exit(got != 0)
