"""megatron-core: without Transformer Engine, the MoE router reads a name that was never imported.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
from megatron.core.transformer.moe.moe_utils import router_gating_linear

try:
    got = router_gating_linear(torch.ones(1, 3), torch.ones(1, 3), None, torch.float32).item()
except NameError as error:
    got = repr(error)
print(f"rank 0: got {got}, should be 3.0", flush=True)
os._exit(got != 3.0)
