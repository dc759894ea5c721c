"""torch 2.9: the norm of a Partial gradient is the sum of its parts' norms, not the norm of their sum.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

mesh = init_device_mesh("cpu", (2,))
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()]))
weight.grad = DTensor.from_local(torch.tensor([-3.0 if dist.get_rank() else 4.0]), mesh, [Partial()])

got = torch.nn.utils.clip_grad_norm_([weight], 100.0).full_tensor().item()
print(f"rank {dist.get_rank()}: got {got}, should be 1.0", flush=True)
dist.barrier()
os._exit(got != 1)
