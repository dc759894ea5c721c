"""Automodel: a weight that was frozen after backward keeps its gradient, which is neither counted nor clipped.

torch's clip and the optimizers go by `grad`, so the whole of it is applied.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from nemo_automodel.components.training.utils import clip_grad_norm

dist.init_process_group("gloo")
weights = torch.nn.ParameterList([torch.zeros(1), torch.zeros(1)])
(3 * weights[0] + 4 * weights[1]).backward()
weights[1].requires_grad_(False)

got = float(clip_grad_norm(1.0, [weights]))
print(f"got {got}, should be 5.0; the frozen gradient is {weights[1].grad.item()}, should be 0.8", flush=True)
os._exit(got != 5)
