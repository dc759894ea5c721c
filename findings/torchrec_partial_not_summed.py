"""torchrec: the norm takes each rank's term of a Partial gradient for the whole, so replicas are clipped differently.

Sequence parallelism leaves the gradient of a norm's weight Partial.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import math
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import KeyedOptimizerWrapper

mesh = init_device_mesh("cpu", (2,))
sharded = torch.nn.Parameter(distribute_tensor(torch.zeros(16), mesh, [Shard(0)]))
sharded.grad = torch.ones_like(sharded)
replicated = torch.nn.Parameter(distribute_tensor(torch.zeros(1), mesh, [Replicate()]))
replicated.grad = DTensor.from_local(torch.tensor([1.0 + dist.get_rank()]), mesh, [Partial()])

weights = {"sharded": sharded, "replicated": replicated}
inner = KeyedOptimizerWrapper(weights, lambda held: torch.optim.SGD(held, lr=0.1))
groups = {sharded: [mesh.get_group()]}
optimizer = GradientClippingOptimizer(inner, GradientClipping.NORM, 1.0, 2.0, True, groups)
got = float(optimizer.clip_grad_norm_())
print(f"rank {dist.get_rank()}: got {got:.4f}, should be 5.0", flush=True)
dist.barrier()
os._exit(not math.isclose(got, 5, rel_tol=1e-6))
