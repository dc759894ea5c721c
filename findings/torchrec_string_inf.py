"""torchrec 1.2.0: with `norm_type="inf"` as a string, the global norm is always 1.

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
weight.grad = distribute_tensor(torch.full((16, 4), 7.0), mesh, [Shard(0)])

inner = KeyedOptimizerWrapper({"weight": weight}, lambda weights: torch.optim.SGD(weights, lr=0.1))
GradientClippingOptimizer(inner, GradientClipping.NORM, 2.0, "inf", True, {weight: [mesh.get_group()]}).step()
largest = weight.grad.full_tensor().max().item()
print(f"rank {dist.get_rank()}: got a largest element of {largest:.4f} after the clip, should be 2", flush=True)
dist.barrier()
os._exit(abs(largest - 2) > 1e-4)
