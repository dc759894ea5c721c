"""Wrong implementations that give the messages which no built-in fault gives. They use only the public API."""

import itertools
import os
import signal
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import clipcheck

_calls = itertools.count()


def _then(misbehave):
    """Return a function that clips plain tensors correctly, and then calls `misbehave(parameters)` on rank 1."""

    def clip(parameters, max_norm, norm_type):
        parameters = list(parameters)
        norm = torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)
        if dist.get_rank() == 1:
            misbehave(parameters)
        return norm

    return clip


def _raise(parameters):
    raise ValueError("no clip today")


def _drop_a_gradient(parameters):
    parameters[0].grad = None


def _widen_a_gradient(parameters):
    parameters[0].grad.data = parameters[0].grad.double()


def _nudge_a_gradient(parameters):
    parameters[0].grad.view(-1)[0] += 1 + next(_calls)


raises = _then(_raise)
is_killed = _then(lambda _: os.kill(os.getpid(), signal.SIGKILL))
exits = _then(lambda _: os._exit(3))
sleeps = _then(lambda _: time.sleep(1000))
deadlocks = _then(lambda _: dist.all_reduce(torch.ones(1)))
leaves_a_collective = _then(lambda _: dist.all_reduce(torch.ones(1), async_op=True))
destroys_the_group = _then(lambda _: dist.destroy_process_group())
drops_a_gradient = _then(_drop_a_gradient)
widens_a_gradient = _then(_widen_a_gradient)
nudges_a_gradient = _then(_nudge_a_gradient)


def returns_its_first_norm(parameters, max_norm, norm_type, first=[]):  # noqa: B006
    first.append(torch.nn.utils.clip_grad_norm_(parameters, max_norm, norm_type))
    return first[0]


class DropsAGradient(clipcheck.Trainer):
    """A DDP trainer whose clip loses the first gradient."""

    handles = frozenset({"ddp"})

    def setup(self, job):
        self.job = job
        self.wrapped = DistributedDataParallel(job.model)
        self.optimizer = job.make_optimizer(job.model.parameters())

    def step(self, batches):
        job = self.job
        for batch in batches:
            (batch.loss(self.wrapped(batch.inputs)) / batch.step_tokens * job.data_ranks).backward()
        job.before_clip({name: p.grad for name, p in job.model.named_parameters()})
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.max_norm, job.norm_type)
        _drop_a_gradient(list(job.model.parameters()))
        job.after_clip({name: p.grad for name, p in job.model.named_parameters()})
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def weights(self):
        return dict(self.job.model.named_parameters())
