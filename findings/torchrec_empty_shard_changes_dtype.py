"""torchrec: a rank drops its empty plain shards, so with two dtypes it can all-reduce another dtype than its peers.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=10))
rank = dist.get_rank()
grads = {"wide": torch.tensor([] if rank else [3.0]), "narrow": torch.tensor([4.0 * rank], dtype=torch.bfloat16)}
shards = {name: torch.nn.Parameter(torch.zeros_like(grad)) for name, grad in grads.items()}
for name, shard in shards.items():
    shard.grad = grads[name]
inner = KeyedOptimizerWrapper(shards, lambda weights: torch.optim.SGD(weights, lr=0.0))
groups = {shard: [dist.group.WORLD] for shard in shards.values()}
optimizer = GradientClippingOptimizer(inner, GradientClipping.NORM, 1.0, 2.0, True, groups)

print(f"rank {rank}: should be 5.0", flush=True)
got = float(optimizer.clip_grad_norm_())
print(f"rank {rank}: got {got}", flush=True)
dist.barrier()
os._exit(got != 5)
