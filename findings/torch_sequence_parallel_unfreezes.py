"""torch: `SequenceParallel` makes a frozen LayerNorm trainable, so its gradients count in the norm.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import SequenceParallel, parallelize_module

layer = torch.nn.LayerNorm(4).requires_grad_(False)
parallelize_module(layer, init_device_mesh("cpu", (2,)), SequenceParallel(use_local_output=True))
layer(torch.eye(4)[None].requires_grad_()).sum().backward()

norms = [weight.grad.full_tensor().norm() for weight in layer.parameters() if weight.grad is not None]
got = float(torch.tensor([0.0, *norms]).norm())
print(f"rank {dist.get_rank()}: got {got}, should be 0.0, since every parameter is frozen", flush=True)
dist.barrier()
os._exit(got != 0)
