"""veomni: in DDP mode, `norm_type` and `error_if_nonfinite` are not passed on.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import math
import os

import torch
import torch.distributed as dist
from veomni.distributed.clip_grad_norm import veomni_clip_grad_norm
from veomni.distributed.parallel_state import init_parallel_state

dist.init_process_group("gloo")
init_parallel_state(dp_size=2, dp_replicate_size=2, dp_mode="ddp", device_type="cpu")
model = torch.nn.Linear(4, 4, bias=False)
wrong = False
for norm_type, right in ((1.0, 16.0), (math.inf, 1.0)):
    model.weight.grad = torch.ones(4, 4)
    norm = veomni_clip_grad_norm(model, 100.0, norm_type)
    print(f"rank {dist.get_rank()}, norm_type {norm_type}: got {norm}, should be {right}", flush=True)
    wrong |= norm != right

model.weight.grad = torch.full((4, 4), math.nan)
try:
    got = str(veomni_clip_grad_norm(model, 100.0, error_if_nonfinite=True))
except RuntimeError:
    got = "RuntimeError"
print(f"rank {dist.get_rank()}, error_if_nonfinite: got {got}, should be RuntimeError", flush=True)
dist.barrier()
os._exit(wrong or got != "RuntimeError")
