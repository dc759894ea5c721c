"""A right job, into which tests/fixes/test_scripts.py edits a fault, and then the fix that is suggested for it."""

import contextlib
import os

import torch
import torch.distributed as dist
from language_model import GLOBAL_BATCH, LanguageModel, next_token_loss, rows
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

MICROBATCHES = 2
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
os.environ.update(RANK=str(rank), WORLD_SIZE=str(ranks))
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("dp",))
torch.manual_seed(0)
plain = LanguageModel()
model = DistributedDataParallel(plain)
weights = list(model.parameters())
optimizer = torch.optim.SGD(weights, lr=0.1)

for step, text in enumerate(rows(12).split(GLOBAL_BATCH), 1):
    microbatches = text.chunk(ranks)[rank].chunk(MICROBATCHES)
    for number, microbatch in enumerate(microbatches, 1):
        with contextlib.nullcontext():
            loss = next_token_loss(model, microbatch) / MICROBATCHES
            loss.backward()
        print(f"step {step}, microbatch {number}")
    torch.nn.utils.clip_grad_norm_(weights, 0.1)
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
