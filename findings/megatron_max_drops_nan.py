"""megatron-core: under the inf norm, Python's max() drops a NaN in any gradient but the first, even on one rank.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import math
import os

import torch
import torch.distributed as dist
from megatron.core.optimizer.clip_grads import get_grad_norm_fp32
from torch.overrides import TorchFunctionMode


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))


dist.init_process_group("gloo")
finite, poisoned = torch.ones(4), torch.tensor([1.0, math.nan])
with CudaOnCpu():
    first = get_grad_norm_fp32([poisoned, finite], math.inf, dist.group.WORLD)
    second = get_grad_norm_fp32([finite, poisoned], math.inf, dist.group.WORLD)
print(f"rank 0: got {first} with NaN in the first gradient and {second} in the second, should be nan", flush=True)
os._exit(not math.isnan(first) or not math.isnan(second))
