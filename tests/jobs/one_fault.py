"""One data-parallel training step, written by hand, with a fault of choice.

The suite runs it as a trainer, `audit_of` audits it, and as a script it is a job to record: one_fault.py [FAULT].
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

import clipcheck

MICROBATCHES = 3


def ranks():
    return dist.get_world_size() if dist.is_initialized() else 1


def weights_of(model):
    """Return the trained matrices. The faults are planted in the last."""
    return [parameter for parameter in model.parameters() if parameter.requires_grad and parameter.ndim == 2]


def backward(model, losses, fault):
    """Accumulate the gradients of some losses, each a function, and sum them over the ranks."""
    if fault != "not-cleared":
        model.zero_grad()
    earlier = {parameter: parameter.grad for parameter in model.parameters() if parameter.grad is not None}
    model.zero_grad()
    for loss in losses:
        if fault == "cleared-for-each-microbatch":
            model.zero_grad()
        (loss() * (ranks() if fault == "summed-not-averaged" else 1)).backward()
    faulty = weights_of(model)[-1]
    for parameter in model.parameters():
        if parameter.grad is not None and ranks() > 1 and not (fault == "not-summed" and parameter is faulty):
            dist.all_reduce(parameter.grad)
        if parameter in earlier:
            parameter.grad += earlier[parameter]
    if fault == "one-tripled":
        faulty.grad *= 3
    if fault == "one-lost":
        faulty.grad = None


def clip(parameters, max_norm, norm_type=2.0, fault=""):
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    power = torch.nn.utils.get_total_norm(gradients, norm_type) ** norm_type
    if fault == "replicas-counted":
        dist.all_reduce(power)
    norm = power ** (1 / norm_type)
    coefficient = (max_norm / (norm + 1e-6)).clamp(max=1)
    for _ in range({"not-scaled": 0, "scaled-twice": 2}.get(fault, 1)):
        for gradient in gradients:
            gradient.mul_(coefficient)
    return norm


class Trainer(clipcheck.Trainer):
    handles = frozenset({"ddp"})
    fault = ""

    def setup(self, job):
        self.job = job
        if self.fault == "frozen-trained":
            job.model.requires_grad_(True)
        self.optimizer = job.make_optimizer(job.model.parameters())

    def step(self, batches):
        job, model = self.job, self.job.model
        losses = [lambda batch=batch: batch.loss(model(batch.inputs)) / batch.step_tokens for batch in batches]
        backward(model, losses, self.fault)
        job.before_clip({name: parameter.grad for name, parameter in model.named_parameters()})
        norm = clip(model.parameters(), job.max_norm, float(job.norm_type), self.fault)
        job.after_clip({name: parameter.grad for name, parameter in model.named_parameters()})
        self.optimizer.step()
        return norm

    def weights(self):
        return dict(self.job.model.named_parameters())


def __getattr__(name):
    """`--impl tests.jobs.one_fault:with_not_summed` names the trainer with that fault."""
    if not name.startswith("with_"):
        raise AttributeError(name)
    return type(name, (Trainer,), {"fault": name.removeprefix("with_").replace("_", "-")})


def network(fault=""):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 3))
    model[0].requires_grad_(fault == "frozen-trained")
    return model


def losses_of(model, step, rank=0, size=1):
    batch = torch.randn(MICROBATCHES, 4, 6, generator=torch.Generator().manual_seed(step))
    return [lambda rows=rows: model(rows.chunk(size)[rank]).square().sum() for rows in batch]


def audit_of(fault):
    model, reference = network(fault), network()
    backward(model, losses_of(model, 0, dist.get_rank(), ranks()), fault)
    sum(loss() for loss in losses_of(reference, 0)).backward()
    mesh = dist.init_device_mesh("cpu", (ranks(),), mesh_dim_names=("ddp",))

    def audited(parameters, max_norm, norm_type):
        return clip(parameters, max_norm, norm_type, fault)

    result = clipcheck.audit(model, audited, 1.0, mesh=mesh, reference=reference)
    return [(cause.kind, list(cause.axes)) for cause in result._result.causes]


def main(fault=""):
    rank = 0
    if "RANK" in os.environ:
        rank = (mesh := dist.init_device_mesh("cpu", (2,), mesh_dim_names=("ddp",))).get_rank()
        assert mesh.size() == ranks()
    model = network(fault)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(4):
        backward(model, losses_of(model, step, rank, ranks()), fault)
        clip(list(model.parameters()), 1.0, 2.0, fault)
        optimizer.step()


if __name__ == "__main__":
    main(*sys.argv[1:])
