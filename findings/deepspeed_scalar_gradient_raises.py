"""deepspeed: a 0-dimensional parameter makes the clip raise.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch
from deepspeed.runtime.utils import clip_grad_norm_

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")

temperature = torch.nn.Parameter(torch.tensor(1.0))
temperature.grad = torch.tensor(3.0)

try:
    got = clip_grad_norm_([temperature], 1.0).item()
except RuntimeError as error:
    got = repr(error)
print(f"got {got}, should be 3.0", flush=True)
os._exit(got != 3)
