"""Adapts an `Accelerator` with an FSDP plugin: `prepare`, `accumulate`, `backward` and `clip_grad_norm_`."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from accelerate import Accelerator, FullyShardedDataParallelPlugin, ParallelismConfig
from accelerate.data_loader import prepare_data_loader
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import GradScalerKwargs
from torch import Tensor
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecision, MixedPrecisionPolicy
from torch.utils.data import DataLoader

from clipcheck.adapters.fsdp1 import gathered_weights
from clipcheck.api import Batch, Case, Job, Trainer
from clipcheck.capture.names import unwrapped_name

_PRECISIONS = {None: "no", torch.bfloat16: "bf16", torch.float16: "fp16"}


class _Accelerated(Trainer):
    """Takes the step that accelerate's guides give for gradient accumulation with a mean over tokens."""

    package = "accelerate"
    handles = frozenset(
        {
            "ddp",
            "fsdp",
            "mixed-precision",
            "loss-scale",
            "cpu-offload",
            "checkpointing",
            "short-window",
            "unused-on-steps",
        }
    )
    on_nonfinite = "apply"

    def unsupported(self, case: Case) -> str | None:
        """Refuse a loss scale in any precision but fp16."""
        if "loss-scale" in case.features and "fp16" not in case.dtypes:
            return 'it scales the loss only with mixed_precision="fp16"'
        return super().unsupported(case)

    def plugin_options(self) -> dict[str, Any]:
        """Return the options of the FSDP plugin that depend on the version of FSDP."""
        raise NotImplementedError

    def parallelism(self) -> ParallelismConfig | None:
        """Return the description of the mesh, or None to shard over all ranks."""
        return None

    def setup(self, job: Job) -> None:
        """Make an Accelerator, and let it prepare the model and the optimizer."""
        self.job = job
        AcceleratorState._reset_state(reset_partial_state=True)  # its state is global, and a rank runs many jobs
        GradientState._reset_state()
        plugin = FullyShardedDataParallelPlugin(
            auto_wrap_policy="transformer_based_wrap",
            transformer_cls_names_to_wrap=sorted({type(block).__name__ for block in job.model.blocks.values()}),
            activation_checkpointing=job.checkpointing,
            **self.plugin_options(),
        )
        self.accelerator = Accelerator(
            mixed_precision=_PRECISIONS[job.compute_dtype],
            gradient_accumulation_steps=job.microbatches,
            fsdp_plugin=plugin,
            parallelism_config=self.parallelism(),
            kwargs_handlers=[GradScalerKwargs(enabled=bool(job.loss_scaling), **job.loss_scaling)],
        )
        self.model, self.optimizer = self.accelerator.prepare(job.model, job.make_optimizer(job.model.parameters()))

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm."""
        norm, averaged_over = None, self.job.data_ranks * self.job.microbatches
        for batch in self._window(batches):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(batch.loss(self.model(batch.inputs)) * (averaged_over / batch.step_tokens))
                if self.accelerator.sync_gradients:
                    norm = self.clip()
                self.optimizer.step()
                self.optimizer.zero_grad()
        return norm

    def _window(self, batches: Sequence[Batch]) -> Iterable[Batch]:
        """Return the microbatches. Fewer than usual are the end of an epoch, which a data loader announces."""
        if len(batches) == self.job.microbatches:
            return batches
        indices: Any = range(len(batches))
        loader = prepare_data_loader(DataLoader(indices), num_processes=1, process_index=0)
        return (batches[int(index)] for index in loader)

    def clip(self) -> Any:
        """Clip all parameters of the model, and return the norm."""
        return self.accelerator.clip_grad_norm_(self.model.parameters(), self.job.max_norm, self.job.norm_type)

    def loss_scale(self) -> float | None:
        """Return the scale for the next step."""
        return self.accelerator.scaler.get_scale()


class Fsdp1(_Accelerated):
    """Trains with `fsdp_version=1` and `use_orig_params`: FULL_SHARD for `fsdp`, and NO_SHARD for `ddp`."""

    handles = _Accelerated.handles | {"unused-on-ranks"}

    def unsupported(self, case: Case) -> str | None:
        """Also refuse layouts that both shard and replicate."""
        if {"ddp", "fsdp"} <= case.layout.keys():
            return "it gives FSDP1 no mesh and no process group, so HYBRID_SHARD can only shard over each whole node"
        return super().unsupported(case)

    def plugin_options(self) -> dict[str, Any]:
        """Return the options for FSDP1. Unless the job names a dtype to reduce in, accelerate chooses the policy."""
        job = self.job
        return {
            "fsdp_version": 1,
            "sharding_strategy": "FULL_SHARD" if "fsdp" in job.context.layout else "NO_SHARD",
            "use_orig_params": True,
            "cpu_offload": job.cpu_offload and job.context.device != "cpu",
            "mixed_precision_policy": job.reduce_dtype and MixedPrecision(job.compute_dtype, job.reduce_dtype),
        }

    def weights(self) -> Mapping[str, Tensor]:
        """Return copies of the whole weights by name."""
        return gathered_weights(self.model)


class Fsdp1Trainable(Fsdp1):
    """Gives the clip the trainable parameters of the optimizer's groups, in place of `model.parameters()`."""

    def clip(self) -> Any:
        """Clip the trainable parameters, and return the norm."""
        trainable = [p for group in self.optimizer.param_groups for p in group["params"] if p.requires_grad]
        return self.accelerator.clip_grad_norm_(trainable, self.job.max_norm, self.job.norm_type)


class Fsdp2(_Accelerated):
    """Trains with `fsdp_version=2`, and a `ParallelismConfig` where the layout has more than `fsdp`."""

    handles = _Accelerated.handles | {"cp"}
    limits = {"cp-replicated": "a ParallelismConfig always shards parameters over cp"}

    def unsupported(self, case: Case) -> str | None:
        """Also refuse a mesh with nothing to shard over."""
        if case.layout.keys() != {"fsdp"} and case.layout.get("fsdp", 1) * case.layout.get("cp", 1) == 1:
            return "it rejects, on purpose, a ParallelismConfig that gives FSDP2 no ranks to shard over"
        return super().unsupported(case)

    def plugin_options(self) -> dict[str, Any]:
        """Return the options for FSDP2. Unless the job names a dtype to reduce in, accelerate chooses the policy."""
        job = self.job
        return {
            "fsdp_version": 2,
            "cpu_offload": job.cpu_offload and CPUOffloadPolicy(pin_memory=job.context.device != "cpu"),
            "mixed_precision_policy": job.reduce_dtype and MixedPrecisionPolicy(job.compute_dtype, job.reduce_dtype),
        }

    def parallelism(self) -> ParallelismConfig | None:
        """Return the description of the mesh, or None to shard over all ranks."""
        layout = self.job.context.layout
        if layout.keys() == {"fsdp"}:
            return None
        return ParallelismConfig(
            dp_replicate_size=layout.get("ddp", 1), dp_shard_size=layout.get("fsdp", 1), cp_size=layout.get("cp", 1)
        )

    def clip(self) -> Any:
        """Clip, and show the gradients. With a loss scale they are read off the update, since the clip unscales."""
        if self.job.loss_scaling:
            return super().clip()
        self.job.before_clip(self._gradients())
        norm = super().clip()
        self.job.after_clip(self._gradients())
        return norm

    def _gradients(self) -> Mapping[str, Tensor | None]:
        return {name: weight.grad for name, weight in self.weights().items()}

    def weights(self) -> Mapping[str, Tensor]:
        """Return this rank's weights by name."""
        return {unwrapped_name(name): weight for name, weight in self.model.named_parameters()}
