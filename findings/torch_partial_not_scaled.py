"""torch 2.9 and 2.10: a Partial gradient is counted in the norm, but is never scaled.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

mesh = init_device_mesh("cpu", (2,))
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(4), mesh, [Replicate()]))
weight.grad = DTensor.from_local(torch.full((4,), 2.0), mesh, [Partial()])  # the sum has a norm of 8

torch.nn.utils.clip_grad_norm_([weight], 1.0)
got = weight.grad.full_tensor().norm().item()
print(f"rank {dist.get_rank()}: after clipping the norm is {got:.4f}, should be 1.0", flush=True)
dist.barrier()
os._exit(abs(got - 1) > 1e-3)
