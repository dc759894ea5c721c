"""megatron-core: the distributed optimizer cannot be made with CPU offload for fp32 weights.

It hands the offloading optimizer slices of the weights. It detaches those of 16-bit weights first, but not these.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.transformer import TransformerConfig
from torch.overrides import TorchFunctionMode


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = function(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))
        is_type_name = function is torch.Tensor.type and isinstance(result, str)
        return result.replace("torch.", "torch.cuda.") if is_type_name else result


torch.cuda.current_device = lambda: "cpu"
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()
config = TransformerConfig(num_layers=1, num_attention_heads=1, use_cpu_initialization=True)
settings = OptimizerConfig(lr=0.1, use_distributed_optimizer=True, optimizer_cpu_offload=True)
torch.cuda.current_stream = torch.cpu.current_stream
with CudaOnCpu():
    layer = ColumnParallelLinear(4, 4, config=config, init_method=config.init_method)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(use_distributed_optimizer=True), layer)
    try:
        get_megatron_optimizer(settings, [model])
        got = "an optimizer"
    except ValueError as error:
        got = repr(error)
print(f"rank 0: got {got}, should be an optimizer", flush=True)
os._exit(got != "an optimizer")
