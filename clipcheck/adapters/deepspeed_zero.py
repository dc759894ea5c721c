"""Adapts DeepSpeed's engine at each ZeRO stage, with `gradient_clipping` set in its configuration."""

from collections.abc import Mapping, Sequence
from typing import Any

import deepspeed
from torch import Tensor

from clipcheck.adapters.deepspeed import NO_SHARED_MEMORY_OP, join_deepspeed
from clipcheck.api import Batch, Case, Job, Trainer

BUCKET_ELEMENTS = 4096  # the default takes 2 GB on each rank


class Engine(Trainer):
    """The engine clips inside `step`, so the gradients are read off the update."""

    package = "deepspeed"
    shim = NO_SHARED_MEMORY_OP
    handles = frozenset({"fsdp"})
    stage: int

    def unsupported(self, case: Case) -> str | None:
        """Refuse every norm but L2, and fp64."""
        if case.norm_type != 2:
            return "the configuration has no norm type: the engine clips by the L2 norm"
        if "fp64" in case.dtypes:
            return "the configuration has no fp64: stage 0 rejects it on purpose, and ZeRO keeps fp32 master weights"
        return super().unsupported(case)

    def setup(self, job: Job) -> None:
        """Make an engine at this class's ZeRO stage."""
        join_deepspeed()
        self.job = job
        config = {
            "train_micro_batch_size_per_gpu": 1,  # only for its throughput figures, since it loads no data
            "gradient_accumulation_steps": job.microbatches,
            "gradient_clipping": job.max_norm,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.stage, "reduce_bucket_size": BUCKET_ELEMENTS},
        }
        optimizer = job.make_optimizer(job.model.parameters())
        self.engine, *_ = deepspeed.initialize(model=job.model, optimizer=optimizer, config=config)

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm that the engine reports."""
        averaged_over = self.job.data_ranks * len(batches)
        for batch in batches:
            self.engine.backward(batch.loss(self.engine(batch.inputs)) * (averaged_over / batch.step_tokens))
            self.engine.step()
        return self.engine.get_global_grad_norm()

    def weights(self) -> Mapping[str, Tensor]:
        """Gather the whole weights, and return copies by name."""
        named = dict(self.job.model.named_parameters())
        with deepspeed.zero.GatheredParameters(list(named.values())):
            return {name: weight.detach().clone() for name, weight in named.items()}


class Zero0(Engine):
    """Trains with plain data parallelism. In fp32 it reports no norm."""

    handles = frozenset({"ddp"})
    stage = 0


class Zero1(Engine):
    """Shards the optimizer's state."""

    stage = 1


class Zero2(Engine):
    """Shards the optimizer's state and the gradients."""

    stage = 2


class Zero3(Engine):
    """Shards the optimizer's state, the gradients and the weights."""

    stage = 3
