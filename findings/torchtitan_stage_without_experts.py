"""torchtitan: a bf16 stage without experts adds an fp32 zero to its norm, and then sends fp32 where others send bf16.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import inspect
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate
from torchtitan.distributed.utils import clip_grad_norm_

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
mesh, rank = init_device_mesh("cpu", (2, 1, 1), mesh_dim_names=("pp", "fsdp", "ep")), dist.get_rank()
gradients = {"fsdp": 1.0} if rank == 0 else {"fsdp": 2.0, "ep": 2.0}
weights = []
for axis, value in gradients.items():
    weight = torch.nn.Parameter(DTensor.from_local(torch.zeros(1, dtype=torch.bfloat16), mesh[axis], [Replicate()]))
    weight.grad = torch.full_like(weight, value)
    weights.append(weight)
options = {"ep_enabled": True} if "ep_enabled" in inspect.signature(clip_grad_norm_).parameters else {}

print(f"rank {rank}: should be 3.0", flush=True)
got = clip_grad_norm_(weights, 1.0, pp_mesh=mesh["pp"], **options).item()
print(f"rank {rank}: got {got}", flush=True)
dist.barrier()
os._exit(abs(got - 3) > 0.05)
