"""Warms up for some steps, captures a CUDA graph, and replays that: cuda_graph.py passes|step [FAULT].

The graph holds the forward and the backward pass, or the whole step. The gradients are averaged by hand.
"""

import os
import sys

import torch
import torch.distributed as dist
from language_model import GLOBAL_BATCH, LanguageModel, next_token_loss, rows

WARM_UP = 0 if "no-warm-up" in sys.argv else 2
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = LanguageModel().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [text.chunk(ranks)[rank].cuda() for text in rows(10).split(GLOBAL_BATCH)]
static = batches[0].clone()


def passes():
    next_token_loss(model, static).backward()
    for weight in model.parameters():
        if not ("graph-lacks-reduction" in sys.argv and torch.cuda.is_current_stream_capturing()):
            dist.all_reduce(weight.grad, dist.ReduceOp.AVG)


def update():
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
    optimizer.step()


for text in batches[:WARM_UP]:
    static.copy_(text)
    passes()
    update()
    optimizer.zero_grad()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    passes()
    if sys.argv[1] == "step":
        update()
for text in batches[WARM_UP:]:
    static.copy_(text)
    graph.replay()
    if sys.argv[1] != "step":
        update()
print(f"rank {rank} ends with {sum(weight.double().sum() for weight in model.parameters()).item():.17g}")
dist.barrier()
dist.destroy_process_group()
