"""Adapts torch's `FullyShardedDataParallel` and its `clip_grad_norm_`.

The layout picks the strategy: NO_SHARD for ddp, FULL_SHARD or SHARD_GRAD_OP for fsdp, and their hybrid forms
for both.
"""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.distributed.fsdp import CPUOffload, MixedPrecision, ShardingStrategy
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.fsdp.wrap import CustomPolicy

from clipcheck import torch_private
from clipcheck.api import Batch, Job, Trainer
from clipcheck.capture.names import unwrapped_name


def gathered_weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Gather the whole weights of a model that FSDP1 wraps, and return copies by name."""
    with FSDP.summon_full_params(model, writeback=False):
        return {unwrapped_name(name): weight.detach().clone() for name, weight in model.named_parameters()}


class FullShard(Trainer):
    """Trains with FULL_SHARD and `use_orig_params=True`."""

    package = "torch"
    handles = frozenset({"ddp", "fsdp", "mixed-precision", "loss-scale", "cpu-offload"})
    use_orig_params = True
    sharded, hybrid = ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD

    def setup(self, job: Job) -> None:
        """Wrap the model with the strategy that fits the layout, and make the optimizer and the scaler."""
        self.job, layout = job, job.context.layout
        if "fsdp" not in layout:
            strategy = ShardingStrategy.NO_SHARD
        elif "ddp" in layout:
            strategy = self.hybrid
        else:
            strategy = self.sharded
        units = set(job.model.blocks.values())
        if not self.use_orig_params:  # FSDP then rejects a unit with both frozen and trainable weights
            units.update(module for name, module in job.model.named_modules() if "adapter" in name)
        self.model = FSDP(
            job.model,
            sharding_strategy=strategy,
            device_mesh=job.context.mesh,
            auto_wrap_policy=CustomPolicy(lambda module: module in units),
            mixed_precision=MixedPrecision(job.compute_dtype, job.reduce_dtype),
            cpu_offload=CPUOffload(job.cpu_offload and job.context.device != "cpu"),
            use_orig_params=self.use_orig_params,
            device_id=torch.empty(0, device=job.context.device).device,
        )
        self.optimizer = job.make_optimizer(self.model.parameters())
        self.scaler = ShardedGradScaler(job.context.device, enabled=bool(job.loss_scaling), **job.loss_scaling)

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm."""
        for index, batch in enumerate(batches):
            # FSDP documents that, with offload, it accumulates gradients only under no_sync().
            waits = self.job.cpu_offload and index < len(batches) - 1
            with self.model.no_sync() if waits else contextlib.nullcontext():
                loss = batch.loss(self.model(batch.inputs)) * self.job.data_ranks / batch.step_tokens
                self.scaler.scale(loss).backward()
        self.scaler.unscale_(self.optimizer)
        norm = self.model.clip_grad_norm_(self.job.max_norm, self.job.norm_type)  # type: ignore[arg-type]
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        return norm

    def weights(self) -> Mapping[str, torch.Tensor]:
        """Return copies of the whole weights by name."""
        return gathered_weights(self.model)

    def loss_scale(self) -> float | None:
        """Return the scale for the next step."""
        return self.scaler.get_scale()


class FlatFullShard(FullShard):
    """Trains with FULL_SHARD, and gives the optimizer FSDP's flat parameters."""

    use_orig_params = False


class ShardGradOp(FullShard):
    """Trains with SHARD_GRAD_OP."""

    sharded, hybrid = ShardingStrategy.SHARD_GRAD_OP, torch_private.hybrid_shard_grad_op()
