"""torch: a compiled layer under FSDP gives no gradient to a tensor-parallel embedding before it.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))


def embedding_norm(is_compiled):
    torch.manual_seed(0)
    embedding, layer = nn.Embedding(8, 4), nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    parallelize_module(embedding, mesh["tp"], RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)))
    if is_compiled:
        layer = torch.compile(layer, backend="aot_eager")
    fully_shard(layer, mesh=mesh["dp"])
    layer(embedding(torch.arange(8)[None])).sum().backward()
    return 0.0 if embedding.weight.grad is None else float(embedding.weight.grad.full_tensor().norm())


got, right = embedding_norm(True), embedding_norm(False)
print(f"rank {dist.get_rank()}: got {got:.4f}, should be {right:.4f}, as without torch.compile", flush=True)
dist.barrier()
os._exit(abs(got - right) > 1e-4)
