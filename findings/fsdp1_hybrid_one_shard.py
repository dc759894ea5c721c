"""torch FSDP1: HYBRID_SHARD with one shard never averages over the replicas.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy

model = FullyShardedDataParallel(
    torch.nn.Linear(1, 1, bias=False),
    sharding_strategy=ShardingStrategy.HYBRID_SHARD,
    device_mesh=init_device_mesh("cpu", (4, 1), mesh_dim_names=("ddp", "fsdp")),
    device_id=torch.device("cpu"),
)
model(torch.tensor([1.0 + dist.get_rank()])).sum().backward()

got = model.clip_grad_norm_(100.0).item()
print(f"rank {dist.get_rank()}: got {got}, should be 2.5", flush=True)
dist.barrier()
os._exit(got != 2.5)
