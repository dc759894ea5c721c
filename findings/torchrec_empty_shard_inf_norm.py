"""torchrec: under the inf norm, a rank whose only shard is empty misses the all-reduce, and the others wait.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

dist.init_process_group("gloo")
rank, group = dist.get_rank(), dist.new_group(timeout=timedelta(seconds=5))
shard = torch.nn.Parameter(torch.zeros(0 if rank == 3 else 1, 4))  # 3 rows on 4 ranks
shard.grad = torch.full_like(shard, 7.0)
bias = torch.nn.Parameter(torch.zeros(4))
bias.grad = torch.zeros(4)

inner = KeyedOptimizerWrapper({"shard": shard, "bias": bias}, lambda weights: torch.optim.SGD(weights, lr=0.1))
dist.barrier()
try:
    GradientClippingOptimizer(inner, GradientClipping.NORM, 1.0, torch.inf, True, {shard: [group]}).step()
    got = "a finished step"
except RuntimeError as error:
    got = repr(error)[:160]
print(f"rank {rank}: got {got}, should be a finished step", flush=True)
dist.barrier()
os._exit(got != "a finished step")
