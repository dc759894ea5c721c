"""Adapts torchtitan's SimpleFSDP: `data_parallel` around the model, then torchtitan's own `clip_grad_norm_`."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from clipcheck.adapters.torchtitan import Torchtitan
from clipcheck.api import Batch, Job, Trainer

try:
    from torchtitan.experiments.graph_trainer.simple_fsdp import MixedPrecisionPolicy, data_parallel
except ModuleNotFoundError as error:
    if error.name != "torchtitan.experiments.graph_trainer":
        raise
    from torchtitan.experiments.simple_fsdp.simple_fsdp import MixedPrecisionPolicy, data_parallel

_AVERAGES = "reduction_divide_factor" in inspect.signature(data_parallel).parameters
"""The versions that have the factor average gradients over ranks. Later ones sum them."""


def _mode(mesh: DeviceMesh) -> str:
    if mesh.ndim == 2:
        return "hybrid_shard"
    return "replicate" if mesh.mesh_dim_names in (("ddp",), ("eddp",)) else "fully_shard"


def _give_fresh_classes(model: nn.Module) -> None:
    """`data_parallel` can tie a module class to its first mesh and dtypes for good, and a rank runs many jobs."""
    fresh = {kind: type(kind.__name__, (kind,), {}) for kind in set(map(type, model.modules()))}
    for module in model.modules():
        module.__class__ = fresh[type(module)]


def _ties(model: nn.Module) -> dict[str, str]:
    """Map each further name of a weight to its first name."""
    first = {weight: name for name, weight in model.named_parameters()}
    every = model.named_parameters(remove_duplicate=False)
    return {name: first[weight] for name, weight in every if name != first[weight]}


class SimpleFSDP(Trainer):
    """Trains with SimpleFSDP. Experts get `reduction_divide_factor` in the versions that have it."""

    package = "torchtitan"
    handles = frozenset({"ddp", "fsdp", "ep", "mixed-precision", "checkpointing", "short-window", "unused-on-steps"})
    on_nonfinite = "apply"
    divides_experts = _AVERAGES

    def setup(self, job: Job) -> None:
        """Wrap the experts and then the model, tie its weights again, and make the optimizer."""
        self.job, mesh, expert_mesh = job, job.context.mesh, job.context.expert_mesh
        assert mesh is not None
        ties = _ties(job.model)
        _give_fresh_classes(job.model)
        if job.checkpointing:
            job.model.checkpoint_blocks()
        policy = MixedPrecisionPolicy(job.compute_dtype, job.reduce_dtype)
        if expert_mesh is not None:
            copies = expert_mesh[tuple(axis for axis in expert_mesh.mesh_dim_names or () if axis != "ep")]
            factor = {"reduction_divide_factor": job.data_ranks} if self.divides_experts else {}
            for experts in job.model.split_experts(expert_mesh["ep"]):
                # As torchtitan does: with more shards than experts, split each expert's weights instead.
                shard_dim = int(copies.size(-1) * expert_mesh["ep"].size() > len(next(experts.parameters())))
                data_parallel(experts, copies, _mode(copies), mp_policy=policy, shard_dim=shard_dim, **factor)
        self.model = data_parallel(job.model, mesh, _mode(mesh), mp_policy=policy)
        wrapped = self.weights()
        for name, first in ties.items():  # Wrapping parts tied weights, and torchtitan's models tie them again.
            owner, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(owner), attribute, wrapped[first])
        self.optimizer = job.make_optimizer(self.model.parameters())

    def step(self, batches: Sequence[Batch]) -> Any:
        """Take one training step, and return the norm."""
        job = self.job
        for batch in batches:
            share = (job.data_ranks if _AVERAGES else 1) / batch.step_tokens
            (batch.loss(self.model(batch.inputs)) * share).backward()
        job.before_clip(self.gradients())
        norm = Torchtitan().clip(list(self.model.parameters()), job.max_norm, job.norm_type, job.context, foreach=True)
        job.after_clip(self.gradients())
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def gradients(self) -> Mapping[str, Tensor | None]:
        """Return this rank's gradients by parameter name."""
        return {name: parameter.grad for name, parameter in self.weights().items()}

    def weights(self) -> Mapping[str, Tensor]:
        """Return this rank's weights by name."""
        return dict(self.model.named_parameters())


class WithoutDivideFactor(SimpleFSDP):
    """Leaves the factor out, so a version that averages divides experts by the size of their own smaller group."""

    divides_experts = False
