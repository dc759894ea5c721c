"""nanotron: without a gradient accumulator, a trainable parameter that has no gradient raises.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from nanotron.optim.clip_grads import clip_grad_norm
from nanotron.parallel.parameters import NanotronParameter

dist.init_process_group("gloo")
used, unused = NanotronParameter(torch.zeros(2)), NanotronParameter(torch.zeros(2))
used.grad = torch.tensor([3.0, 4.0])
try:
    got = clip_grad_norm(dist.group.WORLD, [("used", used), ("unused", unused)], 1.0, None).item()
except AttributeError as error:
    got = repr(error)
print(f"rank 0: got {got}, should be 5.0", flush=True)
os._exit(got != 5)
