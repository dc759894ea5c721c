"""torchtitan: the root of the stages' sum is taken in bf16, and on the CPU torch rounds 1/p to bf16 for that.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.distributed.utils import clip_grad_norm_

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
stages, rank = init_device_mesh("cpu", (2,)), dist.get_rank()
grad = torch.tensor([2.0**30 * rank], dtype=torch.bfloat16)
weight = torch.nn.Parameter(torch.zeros_like(grad))
weight.grad = grad

print(f"rank {rank}: should be 1.0 × 2^30", flush=True)
got = clip_grad_norm_([weight], 1.0, 3.0, pp_mesh=stages).item() / 2**30
print(f"rank {rank}: got {got} × 2^30", flush=True)
dist.barrier()
os._exit(abs(got - 1) > 0.02)
