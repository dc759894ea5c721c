"""Adapts Megatron's whole step: its layers, gradient buffers, schedules, `finalize_model_grads` and optimizers.

The model's layers are swapped for Megatron's, so every flag on a parameter is set by Megatron. `fsdp` is its
`DistributedOptimizer`, which refuses SGD. In SGD cases that gets Adam with both betas 0, an epsilon of 2^40 and 2^40
times the learning rate, which takes the same step. Attention across `cp` is the model's own, since Megatron's needs
Transformer Engine.
"""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import Float16Module
from torch import Tensor, nn

from clipcheck.adapters import megatron_apex, megatron_config
from clipcheck.adapters.megatron_reading import Reader, Snapshot
from clipcheck.adapters.megatron_stage import MegatronStage
from clipcheck.adapters.split_axes import axis_sizes
from clipcheck.api import Batch, Case, Job, Trainer

BUCKET_ELEMENTS = 1000  # the default would put the whole model in one bucket
EXPERT_WIDTH = 8  # in the moe model


def _forward(batches: Iterator[Batch], model: nn.Module) -> tuple[Tensor, Callable[[Tensor], Any]]:
    batch = next(batches)

    def loss(logits: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        return batch.loss(logits), torch.tensor(batch.tokens, dtype=torch.int, device=logits.device), {}

    return model(batch.inputs), loss


def _all_tokens(batches: Sequence[Batch]) -> int:
    """Return the tokens of the step on all ranks. One model divides its loss by another number, which rounds less."""
    total = torch.tensor(sum(batch.tokens for batch in batches), device=batches[0].inputs.device)
    dist.all_reduce(total, group=parallel_state.get_data_parallel_group(with_context_parallel=True))
    return int(total)


def _divided(batch: Batch) -> Batch:
    return replace(batch, loss=lambda logits: batch.loss(logits) / batch.step_tokens, step_tokens=1)


class WholeStep(Trainer):
    """Sums the token losses, which `finalize_model_grads` divides by their number. Nothing overlaps."""

    package = "megatron-core"
    shim = megatron_apex.SHIM
    handles = frozenset(
        {"ddp", "fsdp", "tp", "pp", "cp", "ep", "mixed-precision", "loss-scale", "cpu-offload", "checkpointing"}
        | {"short-window", "unused-on-steps", "unused-on-ranks"}
    )
    on_nonfinite = "apply"
    splits_experts = True
    """Whether `tp` splits each expert, where there is no expert parallelism. That is Megatron's default."""

    def unsupported(self, case: Case) -> str | None:
        """Refuse every norm but L2, fp64, a dynamic loss scale without fp16, and experts that it cannot deal out."""
        if case.norm_type != 2:
            return "the configuration has no norm type: the optimizers clip by the L2 norm"
        if "fp64" in case.dtypes:
            return "the clip asserts fp32, and the optimizers keep fp32 main weights"
        if "loss-scale" in case.features and "fp16" not in case.dtypes:
            return "the configuration gives a dynamic loss scale only to fp16"
        size = axis_sizes(case.layout)
        if "experts-on-tp" in case.features and self.splits_experts and EXPERT_WIDTH % size["tp"]:
            return "it asserts that tp divides the width of an expert"
        if "fsdp" in case.layout and size["fsdp"] * size["cp"] * size["tp"] % size["ep"]:
            return "it asserts that each instance of the distributed optimizer holds every expert"
        return super().unsupported(case)

    def model_options(self, job: Job) -> dict[str, Any]:
        """Return the arguments of the TransformerConfig."""
        return megatron_config.model_options(job, self.splits_experts) | {"calculate_per_token_loss": True}

    def buffer_config(self, job: Job) -> DistributedDataParallelConfig:
        """Return the configuration of the gradient buffers."""
        return megatron_config.buffer_config(job)

    def make_stage(self, config: TransformerConfig, job: Job) -> MegatronStage:
        """Return this rank's part of the model, in Megatron's layers."""
        return MegatronStage(config, job)

    def setup(self, job: Job) -> None:
        """Rebuild the model, wrap it, and make its optimizers, as Megatron's training script does."""
        self.job, device = job, job.context.device
        with megatron_apex.stand_in():
            config, buffers = TransformerConfig(**self.model_options(job)), self.buffer_config(job)
            megatron_config.make_groups(job, config)
            stage = self.make_stage(config, job).to(device)
            module = Float16Module(config, stage) if config.fp16 or config.bf16 else stage
            self.model = DistributedDataParallel(config, buffers, module)
            settings = megatron_config.optimizer_config(job, buffers)
            # By default, biases and norms are a second group.
            overrides: Any = {} if job.optimizer.groups == 1 else None
            self.optimizer = get_megatron_optimizer(settings, [self.model], overrides, use_gloo_process_groups=False)
            config.grad_scale_func = self.optimizer.scale_loss
            if buffers.overlap_grad_reduce:
                config.no_sync_func = self.model.no_sync
            self.reader = Reader(stage.held, self.optimizer, job.context)

    def counted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Return microbatches whose tokens, over all ranks, add up to what the step's loss must be divided by."""
        if self.job.compute_dtype == torch.float16:  # the job's loss scale suits a mean, and would overflow a sum
            batches = [_divided(batch) for batch in batches]
        first, missing = batches[0], batches[0].step_tokens - _all_tokens(batches)
        if parallel_state.get_data_parallel_rank(with_context_parallel=True) == 0:
            first = replace(first, tokens=first.tokens + missing)
        return [first, *batches[1:]]

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm that the optimizer reports."""
        rows, length = batches[0].inputs.shape
        with megatron_apex.stand_in():
            self.model.zero_grad_buffer()
            self.optimizer.zero_grad()
            get_forward_backward_func()(
                forward_step_func=_forward,
                data_iterator=iter(self.counted(batches)),
                model=[self.model],
                num_microbatches=len(batches),
                seq_length=length * parallel_state.get_context_parallel_world_size(),
                micro_batch_size=rows,
            )
            return self._watched_update()

    def _watched_update(self) -> Any:
        """Step the optimizer, and show its gradients as they were when it took their norm and when it applied them."""
        optimizer, snapshots = self.optimizer, list[Snapshot]()

        def after_a_snapshot(method: Callable[[], Any]) -> Any:
            snapshots.append(self.reader.gradients())
            return method()

        methods = ("get_grad_norm", "step_with_ready_grads")
        watched: Any = {name: functools.partial(after_a_snapshot, getattr(optimizer, name)) for name in methods}
        with mock.patch.multiple(optimizer, **watched):
            _, norm, _ = optimizer.step()
        if snapshots:  # after an overflow, it calls neither
            before, after = map(self.reader.by_name, snapshots)
            self.job.before_clip(before)
            self.job.after_clip(after)
        return norm

    def weights(self) -> Mapping[str, Tensor]:
        """Return the fp32 weights that the optimizers keep."""
        return self.reader.by_name(self.reader.weights())

    def loss_scale(self) -> float | None:
        """Return the scale that the next loss will get."""
        return float(self.optimizer.get_loss_scale())


class Overlapped(WholeStep):
    """Takes the other choices: the default mean of each microbatch, overlapped communication, and whole experts."""

    loss_mean = "microbatches"
    splits_experts = False
    limits = dict.fromkeys(
        ("unused-on-steps", "unused-on-ranks"), "overlap_grad_reduce asserts that every parameter gets a gradient"
    )

    def unsupported(self, case: Case) -> str | None:
        """Also refuse padding under context parallelism, where each stretch of a sequence would get its own mean."""
        if case.layout.get("cp", 1) > 1 and "uneven-tokens" in case.features:
            return "without calculate_per_token_loss, it documents that it takes every token to be no padding"
        return super().unsupported(case)

    def model_options(self, job: Job) -> dict[str, Any]:
        """Return the arguments of the TransformerConfig."""
        return megatron_config.model_options(job, self.splits_experts)

    def buffer_config(self, job: Job) -> DistributedDataParallelConfig:
        """Return buffers in several buckets, each of which is reduced as soon as it is ready."""
        is_sharded = "fsdp" in job.context.layout
        return megatron_config.buffer_config(
            job, overlap_grad_reduce=True, overlap_param_gather=is_sharded, bucket_size=BUCKET_ELEMENTS
        )

    def counted(self, batches: Sequence[Batch]) -> Sequence[Batch]:
        """Return microbatches whose tokens are in proportion to what the step's loss must be divided by."""
        total = _all_tokens(batches)
        return [replace(batch, tokens=batch.tokens * batch.step_tokens // total) for batch in batches]


class Uninitialized(WholeStep):
    """Leaves out the initialization of weights that are about to be loaded, as `--no-initialization` does."""

    handles = frozenset({"tp"})  # on other axes it does what the first trainer does

    def model_options(self, job: Job) -> dict[str, Any]:
        """Return the arguments of the TransformerConfig."""
        return super().model_options(job) | {"perform_initialization": False}
