"""SimpleFSDP (torchtitan 0.2.1): `reduction_divide_factor` is ignored where experts have one data-parallel rank.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel

mesh = init_device_mesh("cpu", (1, 4), mesh_dim_names=("efsdp", "ep"))
experts = torch.nn.Module()
experts.weight = torch.nn.Parameter(distribute_tensor(torch.zeros(4, 3), mesh["ep"], [Shard(0)]))
data_parallel(experts, mesh["efsdp"], "fully_shard", reduction_divide_factor=4)

received = torch.ones(4, 3)  # a token from each rank, so the gradient of the mean loss is 1
(received @ experts.weight.to_local().T).sum().backward()
got = next(experts.parameters()).grad.to_local().mean().item()
print(f"rank {dist.get_rank()}: got {got}, should be 1.0", flush=True)
dist.barrier()
os._exit(got != 1)
