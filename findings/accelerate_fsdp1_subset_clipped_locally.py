"""accelerate: under FSDP1, a subset of the parameters is clipped by each rank's own norm.

Without a GPU, the ranks are told that they are GPU ranks, or accelerate would ignore the FSDP plugin.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType

if not torch.cuda.is_available():
    state = PartialState(cpu=True)
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=1, use_orig_params=True))
layer = torch.nn.Linear(24, 1)
layer.bias.requires_grad_(False)
model, _ = accelerator.prepare(layer, torch.optim.SGD(layer.parameters()))
inputs = torch.zeros(24, device=accelerator.device)
inputs[0], inputs[-1] = 3, 4
accelerator.backward(model(inputs).sum())

whole = accelerator.clip_grad_norm_(model.parameters(), 100.0).item()
got = accelerator.clip_grad_norm_([p for p in model.parameters() if p.requires_grad], 100.0).item()
print(f"rank {dist.get_rank()}: all parameters gave {whole}; the trainable ones got {got}, should be 5.0", flush=True)
dist.barrier()
os._exit(got != 5)
