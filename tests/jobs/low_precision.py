"""Trains with torchao under FSDP: low_precision.py float8|nf4.

float8 emulates products in 8 bits, and gathers the weights in them. nf4 has a frozen layer whose weight is in 4 bits.
"""

import os
import sys

import torch
import torch.distributed as dist
from language_model import GLOBAL_BATCH, VOCABULARY, next_token_loss, rows
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
torch.manual_seed(0)
model = nn.Sequential(nn.Embedding(VOCABULARY, 64), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, VOCABULARY))
if sys.argv[1] == "float8":
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    convert_to_float8_training(model, config=Float8LinearConfig(emulate=True, enable_fsdp_float8_all_gather=ranks > 1))
else:
    from bitsandbytes.nn import Linear4bit

    model.insert(1, Linear4bit(64, 64, bias=False, quant_type="nf4", quant_storage=torch.bfloat16).to("cpu"))
if ranks > 1:
    dist.init_process_group("gloo")
    frozen = {weight for weight in model.parameters() if not weight.requires_grad}
    fully_shard(model, mesh=init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",)), ignored_params=frozen)
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = torch.optim.AdamW(weights, lr=1e-3)
for text in rows(8).split(GLOBAL_BATCH):
    next_token_loss(model, text.chunk(ranks)[rank]).backward()
    nn.utils.clip_grad_norm_(weights, 0.1)
    optimizer.step()
    optimizer.zero_grad()
