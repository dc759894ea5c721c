"""Adapts DeepSpeed's engine at each ZeRO stage, with `gradient_clipping` set in its configuration."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad
from packaging.version import Version
from torch import Tensor

from clipcheck.adapters.deepspeed import NO_SHARED_MEMORY_OP, join_deepspeed
from clipcheck.api import Batch, Case, Job, Trainer
from clipcheck.capture.frameworks.deepspeed import loss_scale

with contextlib.suppress(ImportError):  # the engine would import this in each new rank, which takes seconds
    import deepspeed.runtime.zero.muon.muon_optimizer

BUCKET_ELEMENTS = 4096  # the default takes 2 GB on each rank
PERSISTENT_ELEMENTS = 100  # by default, stage 3 would keep every weight of so small a model gathered
_DTYPE_NAMES = {torch.float16: "fp16", torch.bfloat16: "bf16", torch.float32: "fp32"}
_AT_EVERY_STAGE = frozenset(
    {"mixed-precision", "loss-scale", "checkpointing", "short-window", "unused-on-steps", "unused-on-ranks"}
)


def _precision(job: Job, stage: int) -> dict[str, Any]:
    """Return the settings for the dtypes of computation, reduction and accumulation, and for the loss scale."""
    config: dict[str, Any] = {}
    if job.compute_dtype == torch.bfloat16:
        config["bf16"] = {"enabled": True}
    elif job.loss_scaling:
        config["fp16"] = {
            "enabled": True,
            "initial_scale_power": round(math.log2(job.loss_scaling["init_scale"])),
            "loss_scale_window": job.loss_scaling["growth_interval"],
            "hysteresis": 1,  # by default, the scale stays as it is on the first overflow
        }
    elif job.compute_dtype == torch.float16:
        config["fp16"] = {"enabled": True, "loss_scale": 1}
    if job.reduce_dtype:
        config["communication_data_type"] = _DTYPE_NAMES[job.reduce_dtype]
    if job.reduce_dtype == torch.float32 and stage > 0:  # stage 0 accumulates only in the dtype of the model
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    return config


def _configuration(job: Job, stage: int) -> dict[str, Any]:
    zero: dict[str, Any] = {"stage": stage, "reduce_bucket_size": BUCKET_ELEMENTS}
    if stage == 3:
        zero["stage3_param_persistence_threshold"] = PERSISTENT_ELEMENTS
    if job.cpu_offload:
        zero["offload_optimizer"] = {"device": "cpu"}
    if job.cpu_offload and stage == 3:
        zero["offload_param"] = {"device": "cpu"}
    return {
        "train_micro_batch_size_per_gpu": 1,  # only for its throughput figures, since it loads no data
        "gradient_accumulation_steps": job.microbatches,
        "gradient_clipping": job.max_norm,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,  # or offload would take only DeepSpeed's compiled optimizers
        "zero_optimization": zero,
        **_precision(job, stage),
    }


def _checkpoint(block: torch.nn.Module, x: Tensor) -> Tensor:
    """DeepSpeed's usual checkpoint is reentrant, so like torch's it needs an input that takes a gradient."""
    functions = deepspeed.checkpointing
    return (functions.checkpoint if x.requires_grad else functions.non_reentrant_checkpoint)(block, x)


class Engine(Trainer):
    """The engine shows the gradients before `step`. It clips inside it, so the rest is read off the update."""

    package = "deepspeed"
    shim = f"the CPU accelerator says that it supports fp16, and {NO_SHARED_MEMORY_OP}"
    handles = _AT_EVERY_STAGE | {"fsdp", "cpu-offload"}
    on_nonfinite: Literal["skip", None] = "skip"
    loss_scale_schedule = "own"
    stage: int

    def unsupported(self, case: Case) -> str | None:
        """Refuse every norm but L2, fp64, and a loss scale outside fp16."""
        if case.norm_type != 2:
            return "the configuration has no norm type: the engine clips by the L2 norm"
        if "fp64" in case.dtypes:
            return "the configuration has no fp64: stage 0 rejects it on purpose, and ZeRO keeps fp32 master weights"
        if "loss-scale" in case.features and "fp16" not in case.dtypes:
            return "the configuration has a loss scale only for fp16"
        return super().unsupported(case)

    def setup(self, job: Job) -> None:
        """Make an engine at this class's ZeRO stage."""
        join_deepspeed()
        if job.context.device == "cpu":  # its own answer depends on the processor
            get_accelerator().is_fp16_supported = lambda: True
        if job.checkpointing:
            job.model.checkpoint_blocks(_checkpoint)
        self.job, self.sets_boundary = job, False
        self.trainable = {name: weight for name, weight in job.model.named_parameters() if weight.requires_grad}
        optimizer, config = job.make_optimizer(job.model.parameters()), _configuration(job, self.stage)
        self.engine, *_ = deepspeed.initialize(model=job.model, optimizer=optimizer, config=config)

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm that the engine reports."""
        engine, job = self.engine, self.job
        # The engine counts microbatches itself, until a short window makes the caller say where each one ends.
        self.sets_boundary |= len(batches) != job.microbatches
        averaged_over = job.data_ranks * job.microbatches
        for number, batch in enumerate(batches, 1):
            is_last = number == len(batches)
            if self.sets_boundary:
                engine.set_gradient_accumulation_boundary(is_last)
            engine.backward(batch.loss(engine(batch.inputs)) * (averaged_over / batch.step_tokens))
            if is_last and self._shows_gradients():
                job.before_clip(self._gradients())
            if is_last or not self.sets_boundary:
                engine.step()
        return engine.get_global_grad_norm()

    def _shows_gradients(self) -> bool:
        """Before 0.19.8, `safe_get_full_grad` gave a rank's own last gradient, and not the sum in `BF16_Optimizer`."""
        is_older = Version(deepspeed.__version__) < Version("0.19.8")
        return not (is_older and isinstance(self.engine.optimizer, BF16_Optimizer))

    def _gradients(self) -> dict[str, Tensor | None]:
        """Return the whole gradients in fp32, without the loss scale."""
        scale = self.loss_scale() or 1.0
        scaled = {name: safe_get_full_grad(weight) for name, weight in self.trainable.items()}
        return {name: None if grad is None else grad.float() / scale for name, grad in scaled.items()}

    def weights(self) -> Mapping[str, Tensor]:
        """Return copies of the whole fp32 master weights, and of the frozen weights, which have no masters."""
        frozen = {name: weight for name, weight in self.job.model.named_parameters() if name not in self.trainable}
        with deepspeed.zero.GatheredParameters(list(frozen.values())):
            shown = {name: weight.detach().to(torch.float32, copy=True) for name, weight in frozen.items()}
        return shown | {name: self._master(weight).detach().clone() for name, weight in self.trainable.items()}

    def _master(self, weight: Tensor) -> Tensor:
        return safe_get_full_fp32_param(weight)

    def loss_scale(self) -> float | None:
        """Return the scale that the engine's optimizer holds."""
        return loss_scale(self.engine.optimizer) if self.job.loss_scaling else None


class Zero0(Engine):
    """Trains with plain data parallelism. In fp32 it reports no norm."""

    handles = _AT_EVERY_STAGE | {"ddp"}
    on_nonfinite = None  # it skips such a step in 16 bits, and applies it in fp32
    limits = {"fp32-accumulation": "without ZeRO, it rejects a grad_accum_dtype other than the model's"}
    stage = 0

    def _master(self, weight: Tensor) -> Tensor:
        """`safe_get_full_fp32_param` knows only sharded masters. Here the optimizer lists whole ones."""
        if weight.dtype == torch.float32:
            return weight
        optimizer = self.engine.optimizer
        groups = zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True)
        return next(master for group in groups for low, master in zip(*group, strict=True) if low is weight)


class Zero1(Engine):
    """Shards the optimizer's state."""

    stage = 1


class Zero2(Engine):
    """Shards the optimizer's state and the gradients."""

    stage = 2


class Zero3(Engine):
    """Shards the optimizer's state, the gradients and the weights."""

    limits = {"unused-on-ranks": "its manual says that ranks which run different modules can deadlock"}
    stage = 3
