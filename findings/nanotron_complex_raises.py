"""nanotron: complex gradients raise, since it asks for their norm in fp32.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from nanotron.optim.clip_grads import clip_grad_norm
from nanotron.parallel.parameters import NanotronParameter

dist.init_process_group("gloo")
weight = NanotronParameter(torch.zeros(2, dtype=torch.complex64))
weight.grad = torch.tensor([3.0, 4.0j], dtype=torch.complex64)
try:
    got = clip_grad_norm(dist.group.WORLD, [("weight", weight)], 1.0, None).item()
except RuntimeError as error:
    got = repr(error)
print(f"rank 0: got {got}, should be 5.0", flush=True)
os._exit(got != 5)
