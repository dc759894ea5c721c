"""torch FSDP1: with NO_SHARD, `use_orig_params` and mixed precision, a tied weight raises under `no_sync`.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, ShardingStrategy

dist.init_process_group("gloo")
first, second = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
second.weight = torch.nn.init.ones_(first.weight)
model = FullyShardedDataParallel(
    torch.nn.Sequential(first, second),
    sharding_strategy=ShardingStrategy.NO_SHARD,
    mixed_precision=MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32),
    use_orig_params=True,
    device_id=torch.device("cpu"),
)

print("should be 4.0", flush=True)
with model.no_sync():
    model(torch.ones(1)).sum().backward()
model(torch.ones(1)).sum().backward()
print(f"rank {dist.get_rank()}: got {model.clip_grad_norm_(100.0).item()}", flush=True)
dist.barrier()
os._exit(0)
