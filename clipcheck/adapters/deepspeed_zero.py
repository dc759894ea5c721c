"""DeepSpeed's engine at each ZeRO stage, with `gradient_clipping` set in its configuration."""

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
        if case.norm_type != 2:
            return "the configuration has no norm type: the engine clips by the L2 norm"
        if "fp64" in case.dtypes:
            return "the engine trains in fp32, bf16 or fp16"
        return super().unsupported(case)

    def setup(self, job: Job) -> None:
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
        averaged_over = self.job.data_ranks * len(batches)
        for batch in batches:
            self.engine.backward(batch.loss(self.engine(batch.inputs)) * (averaged_over / batch.step_tokens))
            self.engine.step()
        return self.engine.get_global_grad_norm()

    def weights(self) -> Mapping[str, Tensor]:
        named = dict(self.job.model.named_parameters())
        with deepspeed.zero.GatheredParameters(list(named.values())):
            return {name: weight.detach().clone() for name, weight in named.items()}


class Zero0(Engine):
    """Plain data parallel. In fp32 it reports no norm."""

    handles = frozenset({"ddp"})
    stage = 0


class Zero1(Engine):
    stage = 1


class Zero2(Engine):
    stage = 2


class Zero3(Engine):
    stage = 3
