"""deepspeed: the norms of ranks that hold different experts are averaged, and not combined.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.runtime.utils import clip_grad_norm_

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")

expert = torch.nn.Parameter(torch.zeros(1))
expert.allreduce, expert.group_name = False, "ep_size_2"  # how DeepSpeed marks an expert's parameter
expert.grad = torch.tensor([(3.0, 4.0)[dist.get_rank()]])

norm = clip_grad_norm_([expert], 1.0).item()
print(f"rank {dist.get_rank()}: got {norm}, should be 5.0", flush=True)
dist.barrier()
os._exit(norm != 5)
