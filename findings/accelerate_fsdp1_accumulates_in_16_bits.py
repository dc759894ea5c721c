"""accelerate: `accumulate` uses FSDP1's `no_sync`, which adds microbatches up in bf16 although it reduces in fp32.

Without a GPU, the ranks are told that they are GPU ranks, or accelerate would ignore the FSDP plugin.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType
from torch.distributed.fsdp import MixedPrecision

if not torch.cuda.is_available():
    state = PartialState(cpu=True)
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cpu")
policy = MixedPrecision(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
plugin = FullyShardedDataParallelPlugin(fsdp_version=1, mixed_precision_policy=policy)
accelerator = Accelerator(mixed_precision="bf16", gradient_accumulation_steps=4, fsdp_plugin=plugin)
model = accelerator.prepare(torch.nn.Linear(1, 4, bias=False))
for gradient in (1024.0, 2.0, -1024.0, 2.0):  # bf16 holds each of them, and their mean is 1
    with accelerator.accumulate(model):
        accelerator.backward(model(torch.full((1,), gradient, device=accelerator.device)).sum())

got = accelerator.clip_grad_norm_(model.parameters(), 1.0).item()
print(f"rank {dist.get_rank()}: got {got}, should be 2.0", flush=True)
dist.barrier()
os._exit(abs(got - 2) > 1e-5)
