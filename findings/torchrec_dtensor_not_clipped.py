"""torchrec: unless `param_to_pgs` names a sharded parameter, DTensor gradients are not clipped at all.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

mesh = init_device_mesh("cpu", (4,))
weight = torch.nn.Parameter(distribute_tensor(torch.zeros(16, 4), mesh, [Shard(0)]))
weight.grad = distribute_tensor(torch.ones(16, 4), mesh, [Shard(0)])

inner = KeyedOptimizerWrapper({"weight": weight}, lambda weights: torch.optim.SGD(weights, lr=0.1))
GradientClippingOptimizer(inner, GradientClipping.NORM, max_gradient=1.0).step()
norm = weight.grad.full_tensor().norm().item()
print(f"rank {dist.get_rank()}: got a norm of {norm} after the clip, should be 1 (2 if shards clip alone)", flush=True)
dist.barrier()
os._exit(norm > 2)
