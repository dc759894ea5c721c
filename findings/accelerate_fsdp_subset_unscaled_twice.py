"""accelerate: under FSDP and fp16, clipping a subset of the parameters unscales twice, which the scaler refuses.

Without a GPU, the Accelerator is told of GPUs while it is made, and its scaler is kept on the CPU.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import DistributedType, GradScalerKwargs

state = PartialState(cpu=not torch.cuda.is_available())
device, scaler = state.device, torch.amp.GradScaler
state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cuda")
with mock.patch("torch.amp.grad_scaler.GradScaler", lambda **options: scaler(**options | {"device": device.type})):
    plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    accelerator = Accelerator(mixed_precision="fp16", fsdp_plugin=plugin, kwargs_handlers=[GradScalerKwargs(256.0)])
state.device = accelerator.state.device = device

layer = torch.nn.Linear(2, 4)
layer.bias.requires_grad_(False)
model, _ = accelerator.prepare(layer, torch.optim.SGD(layer.parameters()))
accelerator.backward(model(torch.tensor([[3.0, 4.0]], device=device)).sum())
try:
    got = accelerator.clip_grad_norm_([p for p in model.parameters() if p.requires_grad], 1.0).item()
except RuntimeError as error:
    got = repr(error)
print(f"rank {dist.get_rank()}: got {got}, should be 10.0", flush=True)
dist.barrier()
os._exit(got != 10)
