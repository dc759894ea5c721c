"""nanotron: a rank whose shard is empty raises on the inf norm.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from nanotron.optim.clip_grads import clip_grad_norm
from nanotron.parallel.parameters import NanotronParameter

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
rank = dist.get_rank()
shard = NanotronParameter(torch.zeros(1 - rank, 4))
shard.grad = torch.full(shard.shape, 7.0)

print(f"rank {rank}: should be 7.0", flush=True)
got = clip_grad_norm(dist.group.WORLD, [("weight", shard)], 1.0, None, norm_type=torch.inf).item()
print(f"rank {rank}: got {got}", flush=True)
dist.barrier()
os._exit(got != 7)
