"""megatron-core: with full recomputation and a frozen embedding, no transformer layer gets a gradient.

Its checkpoint records a layer for the backward pass only if the layer's input needs a gradient. Adapters on a frozen
model are then left out of the norm and of the update, and nothing raises.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tensor_parallel import random
from megatron.core.transformer import TransformerConfig

torch.cuda.current_device = lambda: "cpu"
random._get_cuda_rng_state = random._set_cuda_rng_state = lambda *args, **kwargs: None
random.initialize_rng_tracker(inference_rng_tracker=True)
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel()


def weights_with_gradients(**recompute):
    config = TransformerConfig(
        num_layers=1, hidden_size=4, num_attention_heads=1, use_cpu_initialization=True, **recompute
    )
    model = GPTModel(config, get_gpt_layer_local_spec(), vocab_size=8, max_sequence_length=3)
    model.embedding.requires_grad_(False)
    tokens, future = torch.arange(3).repeat(2, 1), torch.ones(1, 1, 3, 3, dtype=torch.bool).triu(1)
    model(tokens, tokens, future).sum().backward()
    return sum(weight.grad is not None for weight in model.decoder.layers.parameters())


right = weights_with_gradients()
got = weights_with_gradients(recompute_granularity="full", recompute_method="uniform", recompute_num_layers=1)
print(f"rank 0: got gradients for {got} of the layer's weights, should be {right}", flush=True)
os._exit(got != right)
