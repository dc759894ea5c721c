"""torchrec: the global L2 norm is squared in fp16, so a norm above 256 overflows and the gradients become 0.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

dist.init_process_group("gloo")
shard = torch.nn.Parameter(torch.zeros(2, 4, dtype=torch.float16))
shard.grad = torch.full_like(shard, 100.0)

inner = KeyedOptimizerWrapper({"shard": shard}, lambda weights: torch.optim.SGD(weights, lr=0.1))
GradientClippingOptimizer(inner, GradientClipping.NORM, 1.0, 2.0, True, {shard: [dist.group.WORLD]}).step()
got, due = shard.grad[0, 0].item(), 32**-0.5
print(f"rank {dist.get_rank()}: got elements of {got} after the clip, should be {due:.4f}", flush=True)
dist.barrier()
os._exit(abs(got - due) > 1e-3)
