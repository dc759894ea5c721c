"""torch FSDP2: with one shard and sum reduction, the gradient divide factor is applied twice.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

mesh = init_device_mesh("cpu", (4, 1), mesh_dim_names=("ep", "efsdp"))
layer = fully_shard(torch.nn.Linear(1, 1, bias=False), mesh=mesh["efsdp"])
layer.set_force_sum_reduction_for_comms(True)
layer.set_gradient_divide_factor(4.0)
layer(torch.ones(1)).sum().backward()

got = layer.weight.grad.full_tensor().item()
print(f"rank {dist.get_rank()}: got {got}, should be 0.25", flush=True)
dist.barrier()
os._exit(got != 0.25)
