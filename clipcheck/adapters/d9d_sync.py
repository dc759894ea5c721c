"""Adapts d9d's own step: its parallel styles, its `GradientSynchronizer` with accumulation, and its clip."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from d9d.internals.grad_sync import GradientSynchronizer
from d9d.module.parallelism.api import parallelize_fsdp, parallelize_hsdp, parallelize_replicate

from clipcheck.adapters.d9d import D9d
from clipcheck.api import Batch, Job, Trainer


class Synchronizer(Trainer):
    """Trains with d9d's `GradientSynchronizer`."""

    package = "d9d"

    def setup(self, job: Job) -> None:
        """Apply the parallel style that fits the layout, and bind a synchronizer to the parameters."""
        self.job, model, mesh, layout = job, job.model, job.context.mesh, job.context.layout
        assert mesh is not None
        if "fsdp" not in layout:
            parallelize_replicate(model, mesh)
            model.tie()
        elif "ddp" not in layout:
            parallelize_fsdp(model, mesh)
        elif model.is_tied:  # replicating replaces each parameter, so the head is tied again before it is sharded
            parallelize_replicate(model, mesh["ddp"])
            model.tie()
            parallelize_fsdp(model, mesh["fsdp"])
        else:
            parallelize_hsdp(model, mesh, shard_dim="fsdp")
        self.parameters = dict(model.named_parameters())
        self.optimizer = job.make_optimizer(self.parameters.values())
        groups = [list(self.parameters.values())]
        if "require_accumulations" in inspect.signature(GradientSynchronizer).parameters:
            self.synchronizer = GradientSynchronizer(groups, 1, job.microbatches)
        else:
            self.synchronizer = GradientSynchronizer(groups, 1)
            self.synchronizer.set_required_accumulations(job.microbatches)
        self.synchronizer.bind()

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm."""
        job = self.job
        for batch in batches:
            (batch.loss(job.model(batch.inputs)) / batch.step_tokens).backward()  # d9d sums over ranks
        self.synchronizer.wait()
        job.before_clip({name: parameter.grad for name, parameter in self.parameters.items()})
        norm = D9d().clip(self.parameters.values(), job.max_norm, job.norm_type, job.context)
        job.after_clip({name: parameter.grad for name, parameter in self.parameters.items()})
        self.optimizer.step()
        self.synchronizer.zero_grad()
        return norm

    def weights(self) -> Mapping[str, torch.Tensor]:
        """Return this rank's weights by name."""
        return self.parameters
