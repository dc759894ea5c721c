"""Audits three clip functions on Hugging Face's distilgpt2, under HSDP. Needs transformers.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 examples/audit_distilgpt2.py [FOLDER]
"""

import copy
import math
import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

import clipcheck


def counts_replicas(parameters, max_norm, norm_type):
    """Clip by a sum over every rank, which is right under FSDP and wrong under HSDP."""
    grads = [parameter.grad.to_local() for parameter in parameters]
    power = sum(grad.abs().pow(norm_type).sum() for grad in grads)
    dist.all_reduce(power)
    norm = power ** (1 / norm_type)
    for grad in grads:
        grad.mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm


device = "cuda" if torch.cuda.device_count() >= 4 else "cpu"
mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device).eval()  # no dropout
reference = copy.deepcopy(model)
for block in model.transformer.h:
    fully_shard(block, mesh=mesh)
fully_shard(model, mesh=mesh)

batch = torch.randint(model.config.vocab_size, (4, 16), generator=torch.Generator().manual_seed(0)).to(device)
own = batch.chunk(4)[dist.get_rank()]
model(own, labels=own).loss.backward()
reference(batch, labels=batch).loss.backward()

right = clipcheck.audit(model, "control", max_norm=1.0, reference=reference)
torchs = clipcheck.audit(model, torch.nn.utils.clip_grad_norm_, max_norm=0.1, norm_type=math.inf)
wrong = clipcheck.audit(model, counts_replicas, max_norm=1.0)

for result in (right, torchs, wrong):
    result.save(sys.argv[1] if len(sys.argv) > 1 else "clipcheck-report/audit")
    if dist.get_rank() == 0:
        print(result, flush=True)
dist.barrier()
os._exit(0 if right.ok else 1)  # gloo can abort while the interpreter shuts down
