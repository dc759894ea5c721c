"""Automodel: it looks for Partial in the weight's placements, not the gradient's, so each rank measures its own part.

A sequence-parallel LayerNorm has such a gradient, and Automodel's own sync of replicas leaves it as it is.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from nemo_automodel.components.training.utils import clip_grad_norm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
mesh, rank = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",)), dist.get_rank()
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh, [Replicate()]))
weight.grad = DTensor.from_local(torch.tensor([3.0 + rank]), mesh, [Partial()])

print(f"rank {rank}: should be 7.0", flush=True)
got = clip_grad_norm(1.0, [torch.nn.ParameterList([weight])]).item()
print(f"rank {rank}: got {got}", flush=True)
dist.barrier()
os._exit(got != 7)
