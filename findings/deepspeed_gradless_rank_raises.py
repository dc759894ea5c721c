"""deepspeed: a rank with no gradient, such as a frozen pipeline stage, raises.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE [inf]
"""

import os
import sys
from types import SimpleNamespace

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.utils import clip_grad_norm_

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")
mpu = SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD, get_model_parallel_rank=dist.get_rank)

weight = torch.nn.Parameter(torch.zeros(1))
weight.model_parallel = True
weight.grad = torch.tensor([3.0]) if dist.get_rank() == 0 else None

try:
    got = clip_grad_norm_([weight], 1.0, float(sys.argv[1]) if sys.argv[1:] else 2, mpu).item()
except (IndexError, RuntimeError) as error:
    got = repr(error)[:100]
print(f"rank {dist.get_rank()}: got {got}, should be 3.0", flush=True)
os._exit(got != 3)
