"""AReaL: of a replicated weight's Partial gradient, only the first tp rank's term is measured.

A sequence-parallel norm has such a gradient until FSDP2 sums it, which AReaL's own engines always apply.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from areal.engine.fsdp_utils.grad import fsdp2_clip_grad_norm
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate

mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1), mesh["tp"], [Replicate()]))
weight.grad = DTensor.from_local(torch.tensor([3.0 + dist.get_rank()]), mesh["tp"], [Partial()])

got = fsdp2_clip_grad_norm([weight], 1.0, fsdp_group=mesh.get_group("dp"), tp_group=mesh.get_group("tp"))
print(f"rank {dist.get_rank()}: got {got}, should be 7.0", flush=True)
dist.barrier()
os._exit(got != 7)
