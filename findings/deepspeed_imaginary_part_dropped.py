"""deepspeed: complex gradients are cast to fp32 for the norm, which drops their imaginary parts.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch
from deepspeed.runtime.utils import clip_grad_norm_

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")

weight = torch.nn.Parameter(torch.zeros(1, dtype=torch.complex64))
weight.grad = torch.tensor([3 + 4j])
norm = clip_grad_norm_([weight], 1.0).item()
print(f"got {norm}, should be 5.0", flush=True)
os._exit(norm != 5)
