"""transformers: with fp16 and gradients on several meshes, the Trainer clips before the loss scale is taken out.

Its own FSDP × TP gives two meshes. The norm is then 65536 times too large, and the clipped gradients that much too
small. This runs on the CPU: the Accelerator is told of GPUs while it is made, and its "cuda" means the CPU.

torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os
import tempfile
from unittest import mock

import torch
import torch.distributed as dist
from accelerate import Accelerator, PartialState
from accelerate.utils import DistributedType
from torch.distributed.device_mesh import init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig


def mesh_on_cpu(_, *args, **options):
    return init_device_mesh("cpu", *args, **options)


def accelerator_on_gpus(**options):
    state, scaler = PartialState(), torch.amp.GradScaler
    state.distributed_type, state.device = DistributedType.MULTI_GPU, torch.device("cuda")
    with (
        mock.patch("torch.amp.GradScaler", lambda _: scaler("cpu")),
        mock.patch("torch.distributed.device_mesh.init_device_mesh", mesh_on_cpu),
    ):
        accelerator = Accelerator(**options)
    state.device = accelerator.state.device = torch.device("cpu")
    return accelerator


def weights(model):
    return torch.cat([weight.detach().full_tensor().flatten() for weight in model.parameters()])


def step_length(folder, fp16):
    """Return how far one step of SGD moves the weights. The rate and max_grad_norm are 1, and the norm is above 1."""
    layout = DistributedConfig(fsdp_size=2, tp_size=2)
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=layout, use_kernels=False)
    before = weights(model)
    arguments = TrainingArguments(
        folder, use_cpu=True, fp16=fp16, optim="sgd", learning_rate=1, max_steps=1, save_strategy="no"
    )
    Trainer(model, arguments, train_dataset=[{"input_ids": [1, 2, 3, 4], "labels": [1, 2, 3, 4]}] * 16).train()
    return (weights(model) - before).norm().item()


torch.manual_seed(0)
sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
with tempfile.TemporaryDirectory() as folder, mock.patch("transformers.trainer.Accelerator", accelerator_on_gpus):
    LlamaForCausalLM(LlamaConfig(**sizes)).save_pretrained(folder)
    due, got = step_length(folder, fp16=False), step_length(folder, fp16=True)

print(f"rank {dist.get_rank()}: got {got}, should be {due}, as in fp32", flush=True)
dist.barrier()
os._exit(not abs(got - due) < 0.01)
