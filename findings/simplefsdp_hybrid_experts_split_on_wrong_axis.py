"""SimpleFSDP (torchtitan 0.2.1): `hybrid_shard` splits experts over the axis that should replicate them.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel

mesh = init_device_mesh("cpu", (2, 1, 2), mesh_dim_names=("ddp", "efsdp", "ep"))
experts = torch.nn.Module()
experts.weight = torch.nn.Parameter(distribute_tensor(torch.arange(4.0), mesh["ep"], [Shard(0)]))
due = next(experts.parameters()).to_local().tolist()
data_parallel(experts, mesh["ddp", "efsdp"], "hybrid_shard")

got = next(experts.parameters()).to_local().tolist()
print(f"rank {dist.get_rank()}: got experts {got}, should be {due}", flush=True)
dist.barrier()
os._exit(got != due)
