"""accelerate: the string "inf" works on one mesh, and raises once a plain gradient or a second mesh joins it.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cpu", (4,))
accelerator = Accelerator(cpu=True)
sharded = torch.nn.Parameter(distribute_tensor(torch.zeros(16, 4), mesh, [Shard(0)]))
sharded.grad = distribute_tensor(torch.ones(16, 4), mesh, [Shard(0)])
plain = torch.nn.Parameter(torch.zeros(4))
plain.grad = torch.full((4,), 7.0)

alone = accelerator.clip_grad_norm_([sharded], 100.0, "inf").full_tensor().item()
try:
    got = accelerator.clip_grad_norm_([sharded, plain], 100.0, "inf").item()
except TypeError as error:
    got = repr(error)
print(f"rank {dist.get_rank()}: one mesh gave {alone}; beside a plain gradient got {got}, should be 7.0", flush=True)
dist.barrier()
os._exit(got != 7)
