# my_trainer.py
import torch
from torch.nn.parallel import DistributedDataParallel

import clipcheck


class MyTrainer(clipcheck.Trainer):
    handles = frozenset({"ddp"})

    def setup(self, job):
        self.job = job
        self.wrapped = DistributedDataParallel(job.model)
        self.optimizer = job.make_optimizer(job.model.parameters())

    def step(self, batches):
        job = self.job
        for batch in batches:
            loss = batch.loss(self.wrapped(batch.inputs)) / batch.step_tokens
            (loss * job.data_ranks).backward()  # DDP divides by the number of ranks
        job.before_clip({name: p.grad for name, p in job.model.named_parameters()})
        norm = torch.nn.utils.clip_grad_norm_(job.model.parameters(), job.max_norm, job.norm_type)
        job.after_clip({name: p.grad for name, p in job.model.named_parameters()})
        self.optimizer.step()
        self.optimizer.zero_grad()
        return norm

    def weights(self):
        return dict(self.job.model.named_parameters())
