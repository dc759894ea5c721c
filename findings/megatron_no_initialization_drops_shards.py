"""megatron-core: with perform_initialization=False, the norm counts a split weight only on the first rank of tp.

The layers set `tensor_model_parallel` on a weight while they initialize it, so without that it passes for a copy.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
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
parallel_state.initialize_model_parallel(2)
wrong = False
for initializes in (True, False):
    config = TransformerConfig(
        num_layers=1,
        num_attention_heads=2,
        tensor_model_parallel_size=2,
        use_cpu_initialization=True,
        perform_initialization=initializes,
    )
    with CudaOnCpu():
        layer = ColumnParallelLinear(1, 2, config=config, init_method=config.init_method, bias=False)
        model = DistributedDataParallel(config, DistributedDataParallelConfig(), layer)
        optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0), [model])
        layer.weight.main_grad.fill_(3.0 + dist.get_rank())
        norm = optimizer.step()[1]
    print(f"rank {dist.get_rank()}, perform_initialization={initializes}: got {norm}, should be 5.0", flush=True)
    wrong |= norm != 5.0
dist.barrier()
os._exit(wrong)
