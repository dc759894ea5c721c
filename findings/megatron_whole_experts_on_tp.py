"""megatron-core: whole experts under tensor parallelism, with no expert parallelism, are never summed over tp.

With expert_tensor_parallel_size=1 each rank of tp has a copy of every expert, and gives it its own stretch of the
sequence. The layers join the experts' data-parallel group only if expert_model_parallel_size is above 1.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.moe.moe_utils import get_default_pg_collection
from torch.overrides import TorchFunctionMode


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return function(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))


torch.cuda.current_device = lambda: "cpu"
dist.init_process_group("gloo")
sizes = {"tensor_model_parallel_size": 2, "expert_tensor_parallel_size": 1}
parallel_state.initialize_model_parallel(**sizes)
config = TransformerConfig(
    num_layers=1,
    hidden_size=1,
    num_attention_heads=2,
    sequence_parallel=True,
    num_moe_experts=1,
    moe_ffn_hidden_size=1,
    activation_func=torch.relu,
    add_bias_linear=False,
    init_method=torch.nn.init.ones_,
    output_layer_init_method=torch.nn.init.ones_,
    use_cpu_initialization=True,
    **sizes,
)
with CudaOnCpu():
    linears = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
    experts = SequentialMLP(1, config, linears, get_default_pg_collection())
    model = DistributedDataParallel(config, DistributedDataParallelConfig(), experts)
    token = torch.tensor([[3.0 + dist.get_rank()]])
    model(token, torch.tensor([1]), torch.ones(1))[0].sum().backward()
    finalize_model_grads([model])
got = experts.local_experts[0].linear_fc1.weight.main_grad.item()
print(f"rank {dist.get_rank()}: got a gradient of {got}, should be 7.0", flush=True)
dist.barrier()
os._exit(got != 7.0)
