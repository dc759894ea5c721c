"""Trains with dropout on, and other data on each rank, so that no run on one device can match it.

Each name after the wrapper is a way to train: a fault, or something right that looks like one.
"""

import argparse
import contextlib
import math
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, IGNORED = 64, 24, -100

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("wrapper", choices=["ddp", "fsdp", "fsdp1", "by-hand"])
parser.add_argument("ways", nargs="*")
parser.add_argument("--bf16", action="store_true")
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--steps", type=int, default=6)
parser.add_argument("--microbatches", type=int, default=3)
parser.add_argument("--max-norm", type=float, default=100.0)
parser.add_argument("--lr", type=float, default=0.01)
args = parser.parse_args()
ways, rank, ranks = set(args.ways), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")


class FusedProduct(torch.autograd.Function):
    """Adds the weight's gradient straight into `main_grad`, as Megatron's fused kernel does."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x)
        ctx.weight = weight
        return x @ weight.T.to(x.dtype)

    @staticmethod
    def backward(ctx, gradient):
        (x,), weight = ctx.saved_tensors, ctx.weight
        weight.main_grad += gradient.flatten(0, 1).T.float() @ x.flatten(0, 1).float()
        weight.grad_added_to_main_grad = True
        return gradient @ weight.to(gradient.dtype), torch.full_like(weight, 7.0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)

    def forward(self, x):
        up = (
            FusedProduct.apply(self.norm(x), self.up.weight) + self.up.bias
            if "fused" in ways
            else self.up(self.norm(x))
        )
        return x + nn.functional.dropout(self.down(up.relu()), 0.1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(VOCABULARY, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.gain = nn.Parameter(torch.ones(1))
        if "frozen-float8" in ways:
            self.table = nn.Parameter(torch.randn(WIDTH).to(torch.float8_e4m3fn), requires_grad=False)
        if "tied" in ways:
            self.head.weight = self.embed.weight

    def forward(self, ids):
        x = self.embed(ids) + (self.table.float() if "frozen-float8" in ways else 0)
        for block in self.blocks:
            is_checkpointed = ways & {"checkpoint", "reentrant"}
            x = checkpoint(block, x, use_reentrant="reentrant" in ways) if is_checkpointed else block(x)
        return self.head(x) * self.gain


class ReducingSGD(torch.optim.SGD):
    def step(self):
        for weight in self.param_groups[0]["params"]:
            if "broadcasts-in-step" not in ways and ranks > 1:
                dist.all_reduce(weight.grad.div_(1 if "sums-in-step" in ways else ranks))
            weight.data.add_(weight.grad, alpha=-self.defaults["lr"])
            if "broadcasts-in-step" in ways and ranks > 1:
                dist.broadcast(weight.data, 0)


class ShardClippingSGD(torch.optim.SGD):
    def step(self):
        weights = self.param_groups[0]["params"]
        norm = torch.cat([local(weight.grad).flatten() for weight in weights]).norm()
        for weight in weights:
            local(weight.data).sub_(local(weight.grad) * min(1, args.max_norm / norm.item()) * self.defaults["lr"])


def local(tensor):
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def wrapped(plain):
    if "compile" in ways:
        plain.compile(backend="aot_eager")
    if ranks == 1 or args.wrapper == "by-hand":
        return plain
    if args.wrapper == "ddp":
        return DistributedDataParallel(plain)
    dtypes = [torch.bfloat16] * 2 if args.bf16 else []
    if args.wrapper == "fsdp1":
        options = {"mixed_precision": MixedPrecision(*dtypes), "use_orig_params": "orig-params" in ways}
        return FullyShardedDataParallel(plain, device_id=torch.device("cpu"), **options)
    for module in (*plain.blocks, plain):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(*dtypes))
    if "one-layer-not-divided" in ways:
        plain.blocks[0].set_force_sum_reduction_for_comms(True)
        plain.blocks[0].set_gradient_divide_factor(1.0)
    return plain


def optimizers_of(weights):
    if "no-optimizer" in ways:
        return []
    if ways & {"reduces-in-step", "sums-in-step", "broadcasts-in-step"}:
        return [ReducingSGD(weights, args.lr)]
    if "clips-shards-in-step" in ways:
        return [ShardClippingSGD(weights, args.lr)]
    if "clips-groups" in ways:
        return [torch.optim.AdamW([{"params": weights[::2]}, {"params": weights[1::2]}], args.lr)]
    if "fused-adam" in ways:
        return [torch.optim.AdamW(weights, args.lr, fused=True)]
    if "two-optimizers" in ways:
        return [torch.optim.AdamW(weights[::2], args.lr), torch.optim.SGD(weights[1::2], args.lr, momentum=0.9)]
    return [torch.optim.SGD(weights, args.lr) if "sgd" in ways else torch.optim.AdamW(weights, args.lr)]


torch.manual_seed(args.seed)
plain = Model()
model = wrapped(plain)
weights = [weight for weight in model.parameters() if weight.requires_grad]
optimizers = optimizers_of(weights)
scaler = torch.amp.GradScaler("cpu", 2.0**22 if "overflows" in ways else 256.0, enabled="scaler" in ways)
torch.manual_seed(1000 * args.seed + (0 if "same-data" in ways else rank))


def samples(count):
    ids, labels = torch.randint(VOCABULARY, (2, count, 12))
    if ways & {"mean-of-means", "uneven-tokens", "weighs-ranks"}:
        labels[torch.arange(12) > torch.randint(12, (count, 1))] = IGNORED
    return ids, labels


def windows():
    """Yield the microbatches of each step. The epoch may end in a short window."""
    count = args.microbatches * args.steps - ("short-window" in ways or "short-window-divided" in ways)
    dataset = torch.utils.data.TensorDataset(*samples(4 * count))
    window = []
    for index, batch in enumerate(torch.utils.data.DataLoader(dataset, 4), 1):
        window.append(batch)
        if len(window) == args.microbatches or index == count:
            yield window
            window = []


def over_ranks(tensor):
    if ranks > 1:
        dist.all_reduce(tensor)
    return tensor


def gradients():
    return [local(weight.grad) for weight in weights if weight.grad is not None]


def clear():
    for weight in weights:
        weight.grad = None
        if "fused" in ways:
            weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False


def backward(ids, labels, divisor, reduction="sum"):
    is_autocast = (args.bf16 and (args.wrapper in ("ddp", "by-hand") or ranks == 1)) or "scaler" in ways
    with torch.autocast("cpu", torch.float16 if "scaler" in ways else torch.bfloat16, enabled=is_autocast):
        logits = (plain if "bypasses-wrapper" in ways else model)(ids)
    loss = nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten(), reduction=reduction) / divisor
    if "undivided-term" in ways:
        loss = loss + 0.1 * logits.float().square().mean()
    if "gradient-penalty" in ways:
        (slope,) = torch.autograd.grad(loss, plain.head.weight, create_graph=True)
        loss = loss + 0.1 * slope.square().sum()
    scaler.scale(loss * (math.nan if "nan-batch" in ways and step == 2 else 1)).backward()


def accumulate(step, window):
    own_tokens = sum((labels != IGNORED).sum() for _, labels in window)
    tokens = over_ranks(own_tokens.clone())
    if "sam" in ways or ("warm-up" in ways and step == 1):
        backward(*(window[0] if "sam" in ways else samples(4)), 1)
        clear()
    for index, (ids, labels) in enumerate(window):
        syncs = index == len(window) - 1 - ("syncs-too-early" in ways) and not ("loses-sync" in ways and step > 8)
        with model.no_sync() if isinstance(model, DistributedDataParallel) and not syncs else contextlib.nullcontext():
            if ways & {"mean-of-means", "short-window"}:
                backward(ids, labels, args.microbatches, "mean")
            elif "weighs-ranks" in ways:
                backward(ids, labels, own_tokens)
            else:
                backward(ids, labels, tokens / ranks / (len(window) if "summed" in ways else 1))
        if index == 0 and "drops-first" in ways:
            clear()
        for gradient in gradients():
            if index == 0 and "doubles-first" in ways:
                gradient.mul_(2)
            if "summed-each-microbatch" in ways:
                over_ranks(gradient)
        if "clips-each-microbatch" in ways and index < len(window) - 1:
            clip()
    for weight in weights:
        reduce(weight, own_tokens / tokens if "weighs-ranks" in ways else 1 / ranks)


@torch.no_grad()
def reduce(weight, share):
    if "fused" in ways and weight.grad_added_to_main_grad:
        weight.grad = weight.main_grad
    reduces_elsewhere = ways & {"summed-each-microbatch", "reduces-in-step", "sums-in-step", "broadcasts-in-step"}
    if "broadcasts" in ways:
        dist.broadcast(weight.grad, 0)
    elif args.wrapper == "by-hand" and not reduces_elsewhere:
        over_ranks(weight.grad.mul_(share))
    if "weight-decay" in ways:
        weight.grad.add_(weight, alpha=0.01)
    if "loses-embedding" in ways and weight is plain.embed.weight:
        weight.grad.zero_()
    if "masks" in ways and weight is plain.head.weight:
        weight.grad[::2] = 0
    if "orthogonalises" in ways and weight.ndim == 2:
        left, _, right = torch.linalg.svd(local(weight.grad), full_matrices=False)
        local(weight.grad).copy_(left @ right)


@torch.no_grad()
def clip():
    if ways & {"no-clip", "reduces-in-step", "sums-in-step", "broadcasts-in-step", "clips-shards-in-step"}:
        return
    if "clips-by-value" in ways:
        nn.utils.clip_grad_value_(weights, args.max_norm)
        return
    if "clips-groups" in ways:
        for group in optimizers[0].param_groups:
            nn.utils.clip_grad_norm_(group["params"], args.max_norm)
        return
    if not ways & {"own-clip", "own-clip-in-python", "own-clip-unseen"}:
        getattr(model, "clip_grad_norm_", lambda limit: nn.utils.clip_grad_norm_(weights, limit))(args.max_norm)
        return
    if "own-clip-unseen" in ways:
        power = torch.tensor(sum(float((gradient.double().numpy() ** 2).sum()) for gradient in gradients()))
    else:
        power = sum(gradient.float().square().sum() for gradient in gradients())
    if (args.wrapper == "fsdp") != ("miscounts" in ways):
        over_ranks(power)
    if "own-clip" in ways:
        factor = (args.max_norm / (power.sqrt() + 1e-6)).clamp(max=1)
    else:
        factor = min(1.0, args.max_norm / (power.item() ** 0.5 + 1e-6))
    for gradient in gradients():
        gradient.mul_(factor)


if "steps-on-zeros" in ways:
    for weight in weights:
        weight.grad = torch.zeros_like(weight)
    optimizers[0].step()
clear()
for step, window in enumerate(windows(), 1):
    accumulate(step, window)
    for optimizer in optimizers if scaler.is_enabled() else ():
        scaler.unscale_(optimizer)
    clip()
    is_finite = all(gradient.isfinite().all() for gradient in gradients()) if "skips" in ways else True
    for optimizer in optimizers if is_finite or scaler.is_enabled() else ():
        scaler.step(optimizer)
    scaler.update()
    for weight in [] if optimizers else weights:
        weight.data -= args.lr * weight.grad
    if "never-zeroed" not in ways and (is_finite or "keeps-skipped" not in ways):
        clear()
print(f"rank {rank} ends with {sum(local(weight.detach()).double().sum() for weight in weights):.17g}")
if ranks > 1:
    dist.barrier()
    dist.destroy_process_group()
