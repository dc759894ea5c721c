"""veomni: on the expert path, the string "inf" raises, although the path without experts takes it.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor
from veomni.distributed.clip_grad_norm import veomni_clip_grad_norm
from veomni.distributed.parallel_state import init_parallel_state

dist.init_process_group("gloo")
state = init_parallel_state(dp_size=2, dp_shard_size=2, extra_parallel_sizes=(2,), device_type="cpu")


def ones(rows: int, mesh: dist.DeviceMesh) -> torch.nn.Parameter:
    weight = torch.nn.Parameter(distribute_tensor(torch.zeros(rows, 4), mesh, [Shard(0)]))
    weight.grad = torch.ones_like(weight)
    return weight


dense, expert = ones(4, state.fsdp_mesh), ones(4, state.extra_parallel_fsdp_device_mesh["ep"]["ep_fsdp"])
model = torch.nn.ParameterList([dense, expert])
model._extra_parallel_param_groups = {"ep": [expert], "non_extra_parallel": [dense]}  # as build_optimizer sets it
try:
    norm = veomni_clip_grad_norm(model, 100.0, "inf")
except TypeError as error:
    print(f"rank {dist.get_rank()}: got {error!r}, should be 1.0", flush=True)
    os._exit(1)
print(f"rank {dist.get_rank()}: got {norm}, should be 1.0", flush=True)
dist.barrier()
os._exit(norm != 1.0)
