"""megatron-core: with CPU offload and no distributed optimizer, the first step on 16-bit weights raises.

The offloading optimizer indexes the weights before they are replaced by their fp32 copies. Only the distributed
optimizer makes it again afterwards.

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
half = {"bf16": True, "params_dtype": torch.bfloat16}
config = TransformerConfig(num_layers=1, num_attention_heads=1, use_cpu_initialization=True, **half)
torch.cuda.current_stream = torch.cpu.current_stream
with CudaOnCpu():
    layer = ColumnParallelLinear(1, 1, config=config, init_method=torch.nn.init.ones_, bias=False)
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, optimizer_cpu_offload=True, **half), [model])
    layer.weight.main_grad.fill_(3.0)
    try:
        got = optimizer.step()[1]
    except KeyError as error:
        got = repr(error)
print(f"rank 0: got {got}, should be 3.0", flush=True)
os._exit(got != 3.0)
