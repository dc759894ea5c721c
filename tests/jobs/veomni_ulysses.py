"""Splits each sequence over the ranks, and leaves their reduction to VeOmni's clip, as its DDP mode does.

VeOmni's own models need flash attention's kernels for Ulysses. This model has no attention.
"""

import torch
import torch.distributed as dist
from language_model import GLOBAL_BATCH, LanguageModel, rows
from veomni.distributed.clip_grad_norm import veomni_clip_grad_norm
from veomni.distributed.parallel_state import init_parallel_state

dist.init_process_group("gloo")
rank, ranks = dist.get_rank(), dist.get_world_size()
init_parallel_state(ulysses_size=ranks, dp_mode="ddp", device_type="cpu")
torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
for text in rows(8).split(GLOBAL_BATCH):
    tokens, labels = text[:, :-1].chunk(ranks, 1)[rank], text[:, 1:].chunk(ranks, 1)[rank]
    torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).backward()
    veomni_clip_grad_norm(model, 0.1)
    optimizer.step()
    optimizer.zero_grad()
