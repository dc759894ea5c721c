"""Translates a job into Megatron's process groups and its three configurations."""

import functools
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallelConfig, finalize_model_grads
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from clipcheck.adapters.split_axes import axis_sizes
from clipcheck.api import Job

_HUGE = 2.0**40
"""Adding a gradient's size to this changes nothing in fp32, and dividing by it rounds nothing."""


def _instances(job: Job) -> int:
    """Return how many copies of the distributed optimizer there are."""
    return axis_sizes(job.context.layout)["ddp"] if "fsdp" in job.context.layout else 1


def _precision(job: Job) -> dict[str, Any]:
    dtype = job.compute_dtype or torch.float32
    return {"params_dtype": dtype, "bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16}


@functools.cache
def _make_groups(**group_sizes: int) -> None:
    if parallel_state.is_initialized():
        parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False, **group_sizes)


def make_groups(job: Job, config: TransformerConfig) -> None:
    """Have Megatron make its process groups, once for each process. It orders the ranks as clipcheck does."""
    _make_groups(
        tensor_model_parallel_size=config.tensor_model_parallel_size,
        pipeline_model_parallel_size=config.pipeline_model_parallel_size,
        context_parallel_size=config.context_parallel_size,
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
        num_distributed_optimizer_instances=_instances(job),
    )


def model_options(job: Job, splits_experts: bool) -> dict[str, Any]:
    """Return the arguments of a TransformerConfig. Only Megatron's attention would read its heads and layers."""
    size, precision = axis_sizes(job.context.layout), _precision(job)
    options = {
        "num_layers": size["pp"],
        "num_attention_heads": size["tp"],
        "hidden_size": job.model.embed.embedding_dim,
        "use_cpu_initialization": True,
        "tensor_model_parallel_size": size["tp"],
        "sequence_parallel": size["tp"] > 1,
        "pipeline_model_parallel_size": size["pp"],
        "pipeline_dtype": precision["params_dtype"],
        "variable_seq_lengths": True,
        "context_parallel_size": size["cp"],
        "expert_model_parallel_size": size["ep"],
        "expert_tensor_parallel_size": size["tp"] if splits_experts and "ep" not in job.context.layout else 1,
        "moe_token_dispatcher_type": "alltoall",
        "finalize_model_grads_func": finalize_model_grads,
        **precision,
    }
    if ups := [weight for name, weight in job.model.named_parameters() if name.endswith("experts.up")]:
        options |= {
            "num_moe_experts": len(ups[0]),
            "moe_ffn_hidden_size": ups[0].shape[1],
            "activation_func": torch.tanh,
            "add_bias_linear": False,
            "moe_router_topk": 1,  # the model makes a copy of each token for each of its experts
            "moe_router_pre_softmax": True,
        }
    return options


def buffer_config(job: Job, **options: Any) -> DistributedDataParallelConfig:
    """Return the configuration of the gradient buffers. The `fsdp` axis is that of the distributed optimizer."""
    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=job.reduce_dtype in (None, torch.float32),
        use_distributed_optimizer="fsdp" in job.context.layout,
        num_distributed_optimizer_instances=_instances(job),
        **options,
    )


def _update_rule(job: Job) -> dict[str, Any]:
    settings = job.optimizer
    if settings.kind == "adam":
        first, second = settings.betas
        return {"lr": settings.lr, "adam_beta1": first, "adam_beta2": second, "adam_eps": settings.eps}
    if "fsdp" not in job.context.layout:
        return {"optimizer": "sgd", "lr": settings.lr, "sgd_momentum": 0.0}
    # The distributed optimizer insists on Adam. With no memory, Adam steps by lr * g / (|g| + eps), which is SGD here.
    return {"lr": settings.lr * _HUGE, "adam_beta1": 0.0, "adam_beta2": 0.0, "adam_eps": _HUGE}


def optimizer_config(job: Job, buffers: DistributedDataParallelConfig) -> OptimizerConfig:
    """Return the configuration of the optimizers."""
    options = _update_rule(job) | _precision(job)
    if job.loss_scaling:
        scaling = job.loss_scaling
        options |= {"initial_loss_scale": scaling["init_scale"], "loss_scale_window": scaling["growth_interval"]}
    if job.cpu_offload:
        options |= {"optimizer_cpu_offload": True, "optimizer_offload_fraction": 1.0, "pin_cpu_grads": True}
    return OptimizerConfig(
        clip_grad=job.max_norm,
        weight_decay=0.0,
        hysteresis=1,  # the scale falls on every overflow, as a GradScaler's does
        use_distributed_optimizer=buffers.use_distributed_optimizer,
        overlap_param_gather=buffers.overlap_param_gather,
        **options,
    )
