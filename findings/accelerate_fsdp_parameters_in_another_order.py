"""accelerate: under FSDP, parameters in another order than the model's are compared by value, which raises.

An optimizer's groups give them so. Without a GPU, the ranks are told that they are GPU ranks.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType

if not torch.cuda.is_available():
    PartialState(cpu=True).distributed_type = DistributedType.MULTI_GPU
accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
layer = torch.nn.Linear(2, 4)
groups = [{"params": [layer.bias]}, {"params": [layer.weight], "weight_decay": 0.1}]
model, optimizer = accelerator.prepare(layer, torch.optim.SGD(groups))
accelerator.backward(model(torch.full((1, 2), 2.0, device=accelerator.device)).sum())
try:
    got = accelerator.clip_grad_norm_([p for group in optimizer.param_groups for p in group["params"]], 1.0).item()
except RuntimeError as error:
    got = repr(error)
print(f"rank {dist.get_rank()}: should be 6.0, got {got}", flush=True)
dist.barrier()
os._exit(isinstance(got, str) or abs(got - 6) > 1e-5)
