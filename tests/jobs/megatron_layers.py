"""Trains a tiny GPTModel with Megatron Core's schedules, DistributedDataParallel and optimizer.

Start it with torchrun, on one rank too. The ranks that `--tp` and `--pp` leave over are data-parallel.
"""

import argparse
import functools
import os

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel.random import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from megatron.core.transformer.transformer_layer import TransformerLayer, get_transformer_layer_offset
from torch import nn

VOCABULARY, WIDTH, LENGTH, LAYERS, GLOBAL_BATCH = 48, 16, 12, 2, 8
BUGS = {
    "norm-not-summed": "the norms lack the sequence_parallel flag, so their gradients are never summed over tp",
    "replica-flagged-split": "the row-parallel biases are flagged tensor_model_parallel, so the norm counts each copy",
}


class Norm(nn.LayerNorm):
    """A replicated norm. Without Apex, Megatron's own refuses sequence parallelism."""

    def __init__(self, config, hidden_size, eps):
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        for parameter in self.parameters():
            parameter.sequence_parallel = config.sequence_parallel


class SeededLayer(TransformerLayer):
    """Draws its weights from a seed of its own, so that they do not depend on its pipeline stage."""

    def __init__(self, config, submodules, layer_number, seed, **kwargs):
        torch.manual_seed(seed * 1000 + get_transformer_layer_offset(config) + layer_number)
        super().__init__(config, submodules, layer_number, **kwargs)


def build_model(config, seed):
    layer = get_gpt_layer_local_spec()
    layer.module, layer.params = SeededLayer, {"seed": seed}
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = Norm
    torch.manual_seed(seed * 1000)
    return GPTModel(
        config,
        TransformerBlockSubmodules([layer] * (LAYERS // config.pipeline_model_parallel_size), layer_norm=Norm),
        vocab_size=VOCABULARY,
        max_sequence_length=LENGTH,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=True,
    )


def plant(bug, model):
    for name, parameter in model.named_parameters():
        if bug == "norm-not-summed" and "layernorm" in name:
            del parameter.sequence_parallel
        if bug == "replica-flagged-split" and name.endswith(("linear_proj.bias", "linear_fc2.bias")):
            parameter.tensor_model_parallel = True


def mean_loss(token_losses):
    loss = token_losses.float().mean()
    return loss, {"loss": loss.detach().clone()}


def forward_step(texts, model):
    text = next(texts).cuda()
    tokens, labels = text[:, :-1].contiguous(), text[:, 1:].contiguous()
    positions = torch.arange(LENGTH, device="cuda").expand_as(tokens)
    future = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    return model(tokens, positions, future, labels=labels), mean_loss


def train(options):
    parallel_state.initialize_model_parallel(options.tp, options.pp)
    model_parallel_cuda_manual_seed(options.seed)
    rank, ranks = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    microbatch, rest = divmod(GLOBAL_BATCH, ranks * options.accumulate)
    if rest:
        raise SystemExit(f"The data-parallel ranks times --accumulate must divide the global batch of {GLOBAL_BATCH}.")

    dtype = torch.bfloat16 if options.bf16 else torch.float32
    config = TransformerConfig(
        num_layers=LAYERS,
        hidden_size=WIDTH,
        ffn_hidden_size=40,
        num_attention_heads=4,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        init_method_std=0.1,
        use_cpu_initialization=True,
        tensor_model_parallel_size=options.tp,
        pipeline_model_parallel_size=options.pp,
        sequence_parallel=options.sequence_parallel,
        bf16=options.bf16,
        params_dtype=dtype,
        pipeline_dtype=dtype,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = build_model(config, options.seed).cuda()
    plant(options.bug, model)
    if options.bf16:
        model = Float16Module(config, model)
    sharded = {"use_distributed_optimizer": options.distributed_optimizer}
    model = DistributedDataParallel(config, DistributedDataParallelConfig(grad_reduce_in_fp32=True, **sharded), model)
    settings = OptimizerConfig(lr=1e-2, clip_grad=options.max_norm, bf16=options.bf16, params_dtype=dtype, **sharded)
    settings.optimizer_cpu_offload, settings.optimizer_offload_fraction = bool(options.offload), 1.0
    if options.offload == "precise":  # given this option, the constructor asks Transformer Engine for its version
        settings.use_precision_aware_optimizer = settings.use_precision_aware_optimizer_no_fp8_or_ds_fp8 = True
    optimizer = get_megatron_optimizer(settings, [model])
    forward_backward = functools.partial(
        get_forward_backward_func(),
        forward_step_func=forward_step,
        model=[model],
        num_microbatches=options.accumulate,
        seq_length=LENGTH,
        micro_batch_size=microbatch,
    )

    generator = torch.Generator().manual_seed(options.seed)
    for step in range(1, options.steps + 1):
        text = torch.randint(VOCABULARY, (GLOBAL_BATCH, LENGTH + 1), generator=generator)
        model.zero_grad_buffer()
        optimizer.zero_grad()
        forward_backward(data_iterator=iter(text.chunk(ranks)[rank].split(microbatch)))
        _, norm, _ = optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step} grad_norm {norm:.6f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tp", type=int, default=1)
    parser.add_argument("--pp", type=int, choices=(1, 2), default=1)
    parser.add_argument("--sequence-parallel", action="store_true")
    parser.add_argument("--distributed-optimizer", action="store_true")
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--offload", choices=("plain", "precise"), help="precise is the precision-aware optimizer")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-norm", type=float, default=0.1)
    parser.add_argument("--bug", choices=BUGS, help="; ".join(f"{name}: {text}" for name, text in BUGS.items()))
    options = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    train(options)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
