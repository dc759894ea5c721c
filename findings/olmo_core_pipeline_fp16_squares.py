"""OLMo-core: the pipeline branch squares each stage's norm in fp16, so a norm above 256 becomes inf.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from olmo_core.train.train_module import TransformerPipelineTrainModule

dist.init_process_group("gloo")
stage = torch.nn.Linear(4, 4, bias=False, dtype=torch.float16)
stage.weight.grad = torch.full_like(stage.weight, 100.0)
module = object.__new__(TransformerPipelineTrainModule)
module.model_parts, module.pp_group = [stage], dist.group.WORLD

got = module._clip_grad_norm(1.0).item()
print(f"rank {dist.get_rank()}: got {got}, should be 800.0", flush=True)
dist.barrier()
os._exit(got != 800)
