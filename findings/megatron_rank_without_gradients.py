"""megatron-core: a rank with nothing to count raises under any norm but L2, before it joins the all-reduce.

One rank shows it, since the error comes before any communication. With peers, they would be left waiting.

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
wrong = False
for grads, norm_type in (([], 2.0), ([], 1.0), ([], math.inf), ([torch.ones(0, 4)], math.inf)):
    try:
        with CudaOnCpu():
            got = get_grad_norm_fp32(grads, norm_type, dist.group.WORLD)
    except Exception as error:
        got = repr(error)
    print(f"gradients {grads}, norm_type {norm_type}: got {got}, should be 0.0", flush=True)
    wrong |= got != 0.0
os._exit(wrong)
