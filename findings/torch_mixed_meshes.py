"""torch: gradients on two meshes, such as those of experts and of dense weights, raise.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
dense_mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))
expert_mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("efsdp", "ep"))
dense = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), dense_mesh, [Shard(0)]))
experts = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), expert_mesh, [Replicate(), Shard(0)]))
dense.grad, experts.grad = torch.full_like(dense, 3.0), torch.full_like(experts, 4.0)

print(f"rank {dist.get_rank()}: should be 10.0", flush=True)
norm = torch.nn.utils.clip_grad_norm_([dense, experts], 1.0)
got = (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()
print(f"rank {dist.get_rank()}: got {got}", flush=True)
dist.barrier()
os._exit(abs(got - 10) > 1e-5)
