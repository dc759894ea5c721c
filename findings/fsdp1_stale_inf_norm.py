"""torch FSDP1: where a rank owns only frozen weights, the inf norm is the largest of all steps so far.

That rank all-reduces a zero that FSDP keeps between calls, in place, so it holds the last norm from then on.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import math
import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel

dist.init_process_group("gloo")
frozen, trained = torch.nn.Embedding(4, 4), torch.nn.Linear(4, 4, bias=False)
torch.nn.init.ones_(frozen.weight).requires_grad_(False)
model = torch.nn.Sequential(frozen, trained)
model = FullyShardedDataParallel(model, use_orig_params=True, device_id=torch.device("cpu"))

for scale in (8.0, 1.0):  # every element of the gradient is the scale
    model.zero_grad()
    (model(torch.tensor([0])).sum() * scale).backward()
    got = model.clip_grad_norm_(4.0, math.inf).item()
print(f"rank {dist.get_rank()}: got {got} on the second step, should be 1.0", flush=True)
dist.barrier()
os._exit(got != 1)
