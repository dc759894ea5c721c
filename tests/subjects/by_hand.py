"""Trainers that share no code with the built-in one: whole weights on every rank, and everything kept by hand."""

import torch
import torch.distributed as dist

import clipcheck


def summed(value):
    value = torch.as_tensor(value)
    dist.all_reduce(value)
    return value


class ByHand(clipcheck.Trainer):
    """Right. It hides its gradients, makes its master weights from 16 bits, and declares no policy."""

    handles = frozenset({"ddp", "fsdp", "mixed-precision", "loss-scale", "short-window", "unused-on-ranks"})
    shows_gradients = False
    waits = 0
    """Good steps that it waits, beyond GradScaler's interval, before it doubles the scale."""

    def setup(self, job):
        self.job, self.good_steps, self.scale = job, 0, job.loss_scaling.get("init_scale", 1.0)
        for weight in job.model.parameters():
            weight.data = weight.data.to(job.compute_dtype or weight.dtype).to(weight.dtype)
        self.named = {name: weight for name, weight in job.model.named_parameters() if weight.requires_grad}
        self.optimizer = self.make_optimizer()

    def make_optimizer(self):
        return self.job.make_optimizer(self.named.values())

    def counts(self, batches):
        return [batch.step_tokens for batch in batches]

    def step(self, batches):
        job = self.job
        for batch, count in zip(batches, self.counts(batches), strict=True):
            cast = {name: each.to(job.compute_dtype or each.dtype) for name, each in job.model.named_parameters()}
            (batch.loss(torch.func.functional_call(job.model, cast, batch.inputs)) * self.scale / count).backward()
        for weight in self.named.values():
            weight.grad = summed(torch.zeros_like(weight) if weight.grad is None else weight.grad) / self.scale
        gradients = {name: weight.grad for name, weight in self.named.items()}
        if self.shows_gradients:
            job.before_clip(gradients)
        norm = torch.nn.utils.clip_grad_norm_(self.named.values(), job.max_norm, job.norm_type)
        if self.shows_gradients:
            job.after_clip(gradients)
        if norm.isfinite():
            self.optimizer.step()
        elif not job.loss_scaling:
            self.on_nonfinite_step()
        self.optimizer.zero_grad()
        if job.loss_scaling:
            self.good_steps = self.good_steps + 1 if norm.isfinite() else 0
            if self.good_steps % (job.loss_scaling["growth_interval"] + self.waits) == 0:
                self.scale *= 2 if self.good_steps else 0.5
        return norm

    def on_nonfinite_step(self):
        pass

    def weights(self):
        return dict(self.job.model.named_parameters())

    def loss_scale(self):
        return self.scale


class Applies(ByHand):
    def on_nonfinite_step(self):
        self.optimizer.step()


class Raises(ByHand):
    def on_nonfinite_step(self):
        raise RuntimeError("the norm is not finite")


class RaisesOnOneRank(ByHand):
    def on_nonfinite_step(self):
        if dist.get_rank():
            raise RuntimeError("the norm is not finite")


class GrowsLater(ByHand):
    waits = 1


class MicrobatchMeans(ByHand):
    def counts(self, batches):
        return [max(batch.tokens, 1) * len(batches) * dist.get_world_size() for batch in batches]


class GlobalMicrobatchMeans(ByHand):
    def counts(self, batches):
        return [max(int(summed(batch.tokens)), 1) * len(batches) for batch in batches]


class RankMeans(ByHand):
    def counts(self, batches):
        return [max(sum(batch.tokens for batch in batches), 1) * dist.get_world_size()] * len(batches)


class Momentum(ByHand):
    shows_gradients = True

    def make_optimizer(self):
        return torch.optim.SGD(self.named.values(), 0.05, momentum=0.9, weight_decay=0.01)


class OnlyAdam(ByHand):
    """It builds its optimizer from the job's settings, as an engine does from its configuration."""

    limits = {"sgd": "the engine has only Adam"}

    def make_optimizer(self):
        settings = self.job.optimizer
        return torch.optim.AdamW(self.named.values(), settings.lr, settings.betas, settings.eps, weight_decay=0)


def declaring(trainer, **policies):
    return type(trainer.__name__, (trainer,), policies)


AppliesSaysSo = declaring(Applies, on_nonfinite="apply")
AppliesSaysSkip = declaring(Applies, on_nonfinite="skip")
SkipsSaysRaise = declaring(ByHand, on_nonfinite="raise")
RaisesSaysSo = declaring(Raises, on_nonfinite="raise")
RaisesSaysSkip = declaring(Raises, on_nonfinite="skip")
GrowsLaterSaysSo = declaring(GrowsLater, loss_scale_schedule="own")
MicrobatchMeansSaysSo = declaring(MicrobatchMeans, loss_mean="microbatches")
GlobalMicrobatchMeansSaysSo = declaring(GlobalMicrobatchMeans, loss_mean="global-microbatches")
RankMeansSaysSo = declaring(RankMeans, loss_mean="ranks")
RankMeansSaysMicrobatches = declaring(RankMeans, loss_mean="microbatches")
MomentumSaysSo = declaring(Momentum, own_optimizer=True)
HiddenMomentumSaysSo = declaring(Momentum, own_optimizer=True, shows_gradients=False)
SumsWithMomentum = declaring(MomentumSaysSo, counts=lambda self, batches: [b.step_tokens / 2 for b in batches])
Mistyped = declaring(ByHand, on_nonfinite="skips")
