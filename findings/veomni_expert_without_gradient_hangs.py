"""veomni: a rank whose experts have no gradient skips the all-reduce that its peers wait in.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import math
import os
import threading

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
if state.ep_rank == 0:
    expert.grad = None
right = math.sqrt(32)


def give_up() -> None:
    print(f"rank {dist.get_rank()}: got no answer in 5 s, should be {right:.4f}", flush=True)
    os._exit(1)


threading.Timer(5, give_up).start()
norm = veomni_clip_grad_norm(model, 100.0)
print(f"rank {dist.get_rank()}: got {norm:.4f}, should be {right:.4f}", flush=True)
dist.monitored_barrier()
os._exit(not math.isclose(norm, right, rel_tol=1e-6))
