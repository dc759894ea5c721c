"""Trains a tiny Llama-style model in plain torch, on many layouts and with optional bugs. See --help.

Every layout starts from the same weights and sees the same global batches. Each rank prints a line per step, and at
the end a digest of its own weights.
"""

import contextlib
import hashlib
import math
import sys
import time

import torch
import torch.distributed as dist
import torch.nn.functional as F
from plain_layout import DATA_AXES, Ranks, averages_by_hand, build, named_parameters, split_axes, split_experts
from plain_model import VOCAB, MoE, at_least_fp32, local
from plain_options import ROWS, parse
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.tensor import DTensor

LENGTH, IGNORED = 16, -100

args = ranks = None
"""The options and this rank's place, set once by `main`."""


def say(text):
    """Write the line in one piece, since the ranks share their output."""
    sys.stdout.write(f"rank {ranks.rank} {text}\n")
    sys.stdout.flush()


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_gradient(parameter):
    """Return this rank's part of the gradient, after any sum that a DTensor still has pending."""
    if isinstance(parameter, DTensor) and parameter.grad.placements != parameter.placements:
        parameter.grad = parameter.grad.redistribute(placements=parameter.placements)
    return local(parameter.grad)


def grouped(items, key):
    groups = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def norm_axes(parameter):
    """Return the axes along which the norm of the local gradient is reduced."""
    if "shard-norm" in args.bug:
        return ()
    return tuple(sorted({*split_axes(parameter), *(["tp"] if "replicas-counted" in args.bug else [])}))


def reduce_norm(norm, axes):
    if args.norm_type == math.inf:
        return ranks.reduce(norm.clone(), axes, dist.ReduceOp.MAX)
    return ranks.reduce(norm**args.norm_type, axes) ** (1 / args.norm_type)


def join_norms(norms):
    """Return the model's norm from the norms of this stage's parts."""
    norm = torch.linalg.vector_norm(torch.stack([at_least_fp32(norm) for norm in norms]), args.norm_type)
    return reduce_norm(norm, [] if "stage-norm" in args.bug else ["pp"])


@torch.no_grad()
def clip_by_hand(parameters, max_norm):
    """Clip with none of torch's clip helpers, and return the norm."""
    parameters = list(parameters)
    norms = []
    for axes, group in grouped(parameters, norm_axes).items():
        pieces = [local_gradient(p).flatten() for p in group if p.grad is not None]
        values = at_least_fp32(torch.cat([*pieces, torch.zeros(1)]))
        norms.append(reduce_norm(torch.linalg.vector_norm(values, args.norm_type), axes))
    norm = join_norms(norms)
    factor = (max_norm / (norm + 1e-6)).clamp(max=1)
    for parameter in parameters:
        if parameter.grad is not None:
            local(parameter.grad).mul_(factor)
    return norm


@torch.no_grad()
def clip_with_torch(model, parameters, max_norm):
    """Call torch's clip where it knows the layout. Elsewhere, reduce the norm between its two halves."""
    if args.fsdp1 > 1:
        if "shard-norm" in args.bug:
            return torch.nn.utils.clip_grad_norm_(parameters, max_norm, args.norm_type)
        return model.clip_grad_norm_(max_norm, args.norm_type)
    meshes = grouped(parameters, lambda p: getattr(p, "device_mesh", None))
    sliced = max(args.plain_tp, args.ep_plain) > 1
    if sliced or any(set(norm_axes(p)) != set(split_axes(p)) for p in parameters if ranks.world > 1):
        norms = [
            reduce_norm(torch.nn.utils.get_total_norm([local_gradient(p) for p in group], args.norm_type), axes)
            for axes, group in grouped(parameters, norm_axes).items()
        ]
    elif len(meshes) > 1 or args.pp > 1:
        norms = [whole(torch.nn.utils.get_total_norm([p.grad for p in ps], args.norm_type)) for ps in meshes.values()]
    else:
        return torch.nn.utils.clip_grad_norm_(parameters, max_norm, args.norm_type)
    norm = join_norms(norms)
    for group in meshes.values():
        torch.nn.utils.clip_grads_with_norm_(group, max_norm, norm)
    return norm


def batches():
    """Yield this rank's rows of each global batch, as inputs and labels."""
    generator = torch.Generator().manual_seed(args.seed + 1)
    mine = 0 if "other-data" in args.bug else ranks.data_rank
    for _ in range(args.steps):
        tokens = (torch.rand(ROWS, LENGTH + 1, generator=generator) ** 2 * VOCAB).long()  # Low ids are common.
        labels = tokens[:, 1:].clone()
        if args.uneven_tokens:
            for row, masked in zip(labels, [0, 3, 1, 6, 13, 8, 14, 11], strict=True):
                row[:masked] = IGNORED
        yield tokens[:, :-1].chunk(ranks.data_size)[mine].contiguous(), labels.chunk(ranks.data_size)[mine]


def autocast():
    if args.precision == "scaler":
        return torch.autocast("cpu", torch.float16)
    if args.precision == "autocast" or (args.precision == "mixed" and max(args.fsdp, args.fsdp1) == 1):
        return torch.autocast("cpu", torch.bfloat16)
    return contextlib.nullcontext()


class Training:
    def __init__(self):
        self.model = build(args, ranks)
        self.weights = named_parameters(self.model)
        self.trained = self.master_copies() if args.precision == "master" else self.weights
        groups = grouped(self.trained, lambda name: args.two_optimizers and name.endswith("norm.weight"))
        self.optimizers = [self.optimizer([self.trained[name] for name in groups[key]]) for key in sorted(groups)]
        self.scaler = None
        if args.precision == "scaler":
            kind = ShardedGradScaler if args.fsdp1 > 1 else torch.amp.GradScaler
            self.scaler = kind("cpu", init_scale=args.loss_scale)
        self.schedule = self.pipeline() if args.pp > 1 else None
        self.tokens = self.norm = None

    def master_copies(self):
        copies = {name: weight.detach().float().requires_grad_() for name, weight in self.weights.items()}
        for name, weight in self.weights.items():
            copies[name].split_along = getattr(weight, "split_along", ())
        return copies

    @staticmethod
    def optimizer(parameters):
        rate = 0.0 if "frozen" in args.bug else {"sgd": 1.0, "adamw": 3e-3}[args.optimizer]
        return (torch.optim.SGD if args.optimizer == "sgd" else torch.optim.AdamW)(parameters, lr=rate)

    def pipeline(self):
        from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe  # Slow to import.

        if args.precision in ("autocast", "mixed"):
            self.model.forward = autocast_forward(self.model.forward)
        group = ranks.mesh.get_group("pp")
        stage = PipelineStage(self.model, ranks.index("pp"), args.pp, torch.device("cpu"), group=group)
        kind = ScheduleGPipe if args.schedule == "gpipe" else Schedule1F1B
        return kind(stage, args.accumulate, loss_fn=self.loss, scale_grads=False)

    def loss(self, logits, labels):
        """Return a microbatch's share: summed over microbatches and averaged over ranks, it is the mean per token."""
        total = F.cross_entropy(at_least_fp32(logits).flatten(0, 1), labels.flatten(), reduction="sum")
        if "token-mean" in args.bug:
            loss = total / (labels != IGNORED).sum()
        else:
            loss = total / (self.tokens / ranks.data_size / args.accumulate)
        if "aux-loss" in args.bug:
            loss = loss + sum(module.balance_loss for module in self.model.modules() if isinstance(module, MoE))
        return loss if "no-accumulation-divide" in args.bug else loss / args.accumulate

    def synchronizing(self, last):
        """Return the context of a microbatch, in which only the last one reduces gradients."""
        if args.fsdp > 1:
            self.model.set_requires_gradient_sync(last)
        elif hasattr(self.model, "no_sync") and (not last or ("no-sync" in args.bug and args.fsdp1 == 1)):
            return self.model.no_sync()
        return contextlib.nullcontext()

    def backward(self, inputs, labels):
        """Run every microbatch, and return the losses that this rank computed."""
        self.tokens = ranks.reduce((labels != IGNORED).sum(), DATA_AXES).item()
        losses = []
        if self.schedule:
            first, last = ranks.index("pp") == 0, ranks.index("pp") == args.pp - 1
            self.schedule.step(*([inputs] if first else []), **({"target": labels, "losses": losses} if last else {}))
            return losses
        for i, (x, y) in enumerate(zip(inputs.chunk(args.accumulate), labels.chunk(args.accumulate), strict=True)):
            with self.synchronizing(last=i == args.accumulate - 1):
                with autocast():
                    loss = self.loss(self.model(x), y)
                (self.scaler.scale(loss) if self.scaler else loss).backward()
            losses.append(loss)
        return losses

    @torch.no_grad()
    def finish_gradients(self):
        """Do the reductions that no wrapper does, and hand the gradients to the master copies."""
        experts = split_experts(self.model)
        for name, weight in self.weights.items():
            if weight.grad is None:  # FSDP1 leaves none where the rank holds no part of the parameter.
                continue
            if any(weight is expert for expert in experts):
                # The all-to-all has already summed it over the ranks that split the experts.
                divisor = args.ddp if "experts-not-divided" in args.bug else ranks.data_size
                ranks.reduce(local(weight.grad), ["ddp"]).div_(divisor)
            elif averages_by_hand(args) and ranks.data_size > 1 and "no-sync" not in args.bug:
                ranks.reduce(local(weight.grad), DATA_AXES).div_(ranks.data_size)
            if "sum-not-mean" in args.bug:
                local(weight.grad).mul_(ranks.data_size)
            for scaled, factor in args.scale_gradient:
                if scaled == name:
                    local(weight.grad).mul_(factor)
            if args.precision == "master":
                self.trained[name].grad, weight.grad = weight.grad.float(), None

    def clip(self):
        """Clip, and return the number to log."""
        if args.clip == "none":
            return None
        parameters = list(self.trained.values())
        if args.clip == "by-hand":
            return clip_by_hand(parameters, args.max_norm).item()
        norm = clip_with_torch(self.model, parameters, args.max_norm)
        return (local(norm) if "logs-local" in args.bug else whole(norm)).item()

    def step(self, inputs, labels):
        """Train on one batch, and return its loss."""

        def closure():
            for optimizer in self.optimizers:
                optimizer.zero_grad()
            losses = self.backward(inputs, labels)
            self.finish_gradients()
            if self.scaler and "no-unscale" not in args.bug:
                for optimizer in self.optimizers:
                    self.scaler.unscale_(optimizer)
            self.norm = self.clip()
            return sum((loss.detach() for loss in losses), torch.zeros((), dtype=torch.float64))

        loss = self.optimizers[0].step(closure) if args.closure else closure()
        for optimizer in self.optimizers[1:] if args.closure else self.optimizers:
            if self.scaler:
                self.scaler.step(optimizer)
            else:
                optimizer.step()
        if self.scaler:
            self.scaler.update()
        if args.precision == "master":
            with torch.no_grad():
                for name, weight in self.weights.items():
                    weight.copy_(self.trained[name])
        return ranks.reduce(loss, ["pp", *DATA_AXES]).item() / ranks.data_size

    def digest(self):
        digest = hashlib.sha256()
        for weight in [*self.weights.values(), *(self.trained.values() if args.precision == "master" else [])]:
            digest.update(local(weight.detach()).flatten().view(torch.uint8).numpy().tobytes())
        return digest.hexdigest()


def autocast_forward(forward):
    """Wrap a stage's forward, since a schedule runs backward in the same call."""

    def wrapped(x):
        with autocast():
            return forward(x)

    return wrapped


def main():
    global args, ranks
    args = parse()
    ranks = Ranks(args)
    training = Training()
    # Ranks that hold the same activations need the same dropout masks.
    torch.manual_seed(args.seed + 2 + ranks.rank // (1 if "dropout-differs" in args.bug else args.plain_tp))
    if "unseeded-norm" in args.bug:
        training.weights["norm.weight"].data.add_(ranks.rank / 10)
    for step, (inputs, labels) in enumerate(batches()):
        if ranks.rank == ranks.world - 1:
            if step == args.crash_at:
                raise RuntimeError(f"crashed on purpose at step {step}")
            while step == args.hang_at:
                time.sleep(60)
        loss = training.step(inputs, labels)
        say(f"step {step} loss {loss} norm {training.norm}")
    say(f"sha256 {training.digest()}")
    if ranks.world > 1:
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
