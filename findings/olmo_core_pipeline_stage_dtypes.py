"""OLMo-core: each stage all-reduces its norm in its own dtype, and a stage without gradients uses fp32.

Beside bf16 stages the buffers differ in size, and gloo aborts.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import datetime
import os

import torch
import torch.distributed as dist
from olmo_core.train.train_module import TransformerPipelineTrainModule

dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=30))
stage = torch.nn.Linear(3, 4, bias=False, dtype=torch.bfloat16)
if dist.get_rank() == 0:
    stage.requires_grad_(False)
else:
    stage.weight.grad = torch.ones_like(stage.weight)
module = object.__new__(TransformerPipelineTrainModule)
module.model_parts, module.pp_group = [stage], dist.group.WORLD

print(f"rank {dist.get_rank()}: the norm should be 6.0", flush=True)
got = module._clip_grad_norm(1.0).item()
print(f"rank {dist.get_rank()}: got {got}", flush=True)
dist.barrier()
os._exit(got != 6)
