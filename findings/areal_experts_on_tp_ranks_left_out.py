"""AReaL: where ep borrows the ranks of tp, the experts of every tp rank but the first are taken for copies.

The mesh is Archon's for etp=1, and the groups are those that its optimizer_step passes.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from areal.engine.fsdp_utils.grad import fsdp2_clip_grad_norm
from areal.experimental.models.archon import ArchonParallelDims
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("gloo")
dims = ArchonParallelDims(dp_shard=1, tp=2, ep=2, etp=1, world_size=2, device_type="cpu")
experts = torch.nn.Module()
experts.weight = torch.nn.Parameter(distribute_tensor(torch.zeros(2, 1), dims.get_mesh("ep"), [Shard(0)]))
weight = fully_shard(experts, mesh=dims.get_mesh("dp_shard_mod_ep")).weight
weight.grad = torch.full_like(weight, 3.0 + dist.get_rank())

got = fsdp2_clip_grad_norm([weight], 1.0, fsdp_group=dims.get_group("dp"), tp_group=dims.get_group("tp"))
print(f"rank {dist.get_rank()}: got {got}, should be 5.0", flush=True)
dist.barrier()
os._exit(got != 5)
