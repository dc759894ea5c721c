"""torchtitan: with error_if_nonfinite, only the stage that holds the NaN raises.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.distributed.utils import clip_grad_norm_

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
stages, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
grad = torch.tensor([torch.nan if rank else 1.0])
weight = torch.nn.Parameter(torch.zeros_like(grad))
weight.grad = grad

print(f"rank {rank}: should be a non-finite error", flush=True)
try:
    clip_grad_norm_([weight], 1.0, error_if_nonfinite=True, pp_mesh=stages)
    got = "no error"
except RuntimeError as error:
    got = "non-finite error" if "non-finite" in str(error) else "a wait that timed out"
print(f"rank {rank}: got {got}", flush=True)
time.sleep(12 * rank)  # as a loop that catches the error would, stay alive
os._exit(got != "non-finite error")
