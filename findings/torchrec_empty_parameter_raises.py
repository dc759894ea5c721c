"""torchrec: a sharded parameter without elements raises, if its process group has no other.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

dist.init_process_group("gloo")
empty, other = torch.nn.Parameter(torch.zeros(0)), torch.nn.Parameter(torch.zeros(1))
empty.grad, other.grad = torch.zeros(0), torch.tensor([4.0])
inner = KeyedOptimizerWrapper({"empty": empty, "other": other}, lambda weights: torch.optim.SGD(weights, lr=0.0))
optimizer = GradientClippingOptimizer(inner, GradientClipping.NORM, 1.0, 2.0, True, {empty: [dist.group.WORLD]})

print("the norm should be 4.0", flush=True)
got = float(optimizer.clip_grad_norm_())
print(f"rank 0: got {got}", flush=True)
os._exit(got != 4)
