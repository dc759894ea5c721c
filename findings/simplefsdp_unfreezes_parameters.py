"""SimpleFSDP: `data_parallel` makes frozen parameters trainable, so their gradients count in the norm.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torchtitan.distributed.utils import clip_grad_norm_

try:
    from torchtitan.experiments.graph_trainer.simple_fsdp import data_parallel
except ModuleNotFoundError:
    from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel

layer = torch.nn.Linear(8, 4)
layer.weight.requires_grad_(False)
data_parallel(layer, init_device_mesh("cpu", (4,)), "fully_shard")
layer(torch.ones(1, 8)).sum().backward()

due = dict(layer.named_parameters())["bias"].grad.full_tensor().norm().item()
got = clip_grad_norm_(list(layer.parameters()), 1.0).item()
print(f"rank {dist.get_rank()}: got {got}, should be {due}, the norm of the bias's gradient", flush=True)
dist.barrier()
os._exit(abs(got - due) > 1e-4)
