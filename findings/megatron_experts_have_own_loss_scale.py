"""megatron-core: in fp16 with expert parallelism, an overflow of dense gradients does not lower the experts' scale.

Each optimizer of the chain has its own scaler, and the loss is multiplied by the first one's scale. From then on the
experts' gradients are unscaled by another number, in the norm and in the update. Megatron Core accepts this
configuration, though the argument checks of Megatron-LM's training script have refused it.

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
parallel_state.initialize_model_parallel(expert_model_parallel_size=2)
half = {"fp16": True, "params_dtype": torch.float16}
config = TransformerConfig(
    num_layers=1,
    hidden_size=1,
    num_attention_heads=1,
    num_moe_experts=2,
    moe_ffn_hidden_size=1,
    expert_model_parallel_size=2,
    add_bias_linear=False,
    use_cpu_initialization=True,
    **half,
)
with CudaOnCpu():
    options = {"config": config, "init_method": config.init_method, "bias": False}
    dense, expert = (ColumnParallelLinear(1, 1, is_expert=is_expert, **options) for is_expert in (False, True))
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), torch.nn.ModuleList([dense, expert]))
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.0, initial_loss_scale=256, hysteresis=1, **half), [model])
    dense.weight.main_grad.fill_(torch.inf)
    optimizer.step()
    model.zero_grad_buffer()
    expert.weight.main_grad.copy_(optimizer.scale_loss(torch.tensor(3.0 + dist.get_rank())))
    norm = optimizer.step()[1]
print(f"rank {dist.get_rank()}: got {norm} in the step after the overflow, should be 5.0", flush=True)
dist.barrier()
os._exit(norm != 5.0)
