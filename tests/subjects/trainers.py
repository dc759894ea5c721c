"""Trainers for the harness's tests."""

import torch
from torch.distributed.fsdp import fully_shard

import clipcheck
from clipcheck.faults.combinations import NanStepNotSkipped
from clipcheck.faults.steps import ExpertFactorMissing, FrozenParametersTrained, TrainerLogsLocalNorm
from clipcheck.fixtures.trained.trainer import TorchTrainer
from clipcheck.torch_private import local


class Hidden(clipcheck.Trainer):
    """Right, and shows neither its gradients nor its norm."""

    handles = frozenset({"fsdp"})
    factor = 1.0

    def setup(self, job):
        self.job, self.model = job, fully_shard(job.model, mesh=job.context.mesh)
        self.optimizer = job.make_optimizer(self.model.parameters())

    def step(self, batches):
        for batch in batches:
            (batch.loss(self.model(batch.inputs)) * self.job.data_ranks / batch.step_tokens).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), self.job.max_norm * self.factor, self.job.norm_type)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        return dict(self.model.named_parameters())


class HiddenAndOff(Hidden):
    factor = 1.001


class UnfreezesAndMissesTheExpertFactor(FrozenParametersTrained, ExpertFactorMissing):
    """Two faults, of which only the second is left if nothing is frozen."""


class Nudged(TorchTrainer):
    """Scales one more parameter's gradient by 1.001 each time that it is made."""

    made = 0

    def setup(self, job):
        super().setup(job)
        self.name = sorted(self.parameters)[Nudged.made % len(self.parameters)]
        Nudged.made += 1

    def unscale(self):
        local(self.parameters[self.name].grad).mul_(1.001)


class LogsLocallyAndAppliesNan(TrainerLogsLocalNorm, NanStepNotSkipped):
    """Two faults, of which the second shows only in a later step."""
