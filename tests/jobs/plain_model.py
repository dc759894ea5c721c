"""The Llama-style model that plain.py trains."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

VOCAB, DIM, HEAD_DIM, HIDDEN, EXPERTS = 101, 32, 8, 44, 4


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def at_least_fp32(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def summed(tensor, group):
    tensor = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(tensor, group=group)
    return tensor


def exchanged(rows, sent, received, group):
    result = rows.new_empty(sum(received), *rows.shape[1:])
    dist.all_to_all_single(result, rows.contiguous(), received, sent, group=group)
    return result


class SumInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group), None


class SumInForward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        return summed(x, group)

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows, sent, received, group):
        ctx.way_back = received, sent, group
        return exchanged(rows, sent, received, group)

    @staticmethod
    def backward(ctx, grad):
        return exchanged(grad, *ctx.way_back), None, None, None


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(DIM))

    def forward(self, x):
        wide = at_least_fp32(x)
        return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype) * self.weight


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(DIM, DIM, bias=False) for _ in range(4))

    def forward(self, x):
        q, k, v = (f(x).unflatten(-1, (-1, HEAD_DIM)).transpose(1, 2) for f in (self.q, self.k, self.v))
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class MLP(nn.Module):
    """SwiGLU. With a `group`, each of its ranks holds a slice of the hidden units."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(DIM, HIDDEN, bias=False)
        self.up = nn.Linear(DIM, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, DIM, bias=False)
        self.group, self.sums_input = None, True

    def forward(self, x):
        if self.group is not None and self.sums_input:
            x = SumInBackward.apply(x, self.group)
        x = self.down(F.silu(self.gate(x)) * self.up(x))
        return x if self.group is None else SumInForward.apply(x, self.group)


class MoE(nn.Module):
    """Linear experts in one stacked weight. With a `group`, each of its ranks holds some of them."""

    def __init__(self, top_k, balance):
        super().__init__()
        self.router = nn.Linear(DIM, EXPERTS, bias=False)
        self.experts = nn.Parameter(torch.randn(EXPERTS, DIM, DIM) / DIM**0.5)
        self.top_k, self.balance = top_k, balance
        self.group = None
        self.balance_loss = None

    def forward(self, x):
        tokens = x.flatten(0, 1)
        scores = at_least_fp32(self.router(tokens)).softmax(-1)
        weights, chosen = scores.topk(self.top_k)
        order = chosen.flatten().argsort(stable=True)
        counts = chosen.flatten().bincount(minlength=EXPERTS)
        if self.balance:
            self.balance_loss = EXPERTS * (scores.mean(0) * counts / chosen.numel()).sum()
        run = self.run_here if self.group is None else self.run_on_owners
        results = run(tokens[order // self.top_k], counts)[order.argsort()].unflatten(0, (-1, self.top_k))
        return (results * weights[..., None]).sum(1).view_as(x).to(x.dtype)

    def run_here(self, rows, counts):
        """Apply this rank's experts, over and over in turn, to runs of `counts` rows."""
        experts = local(self.experts).to(rows.dtype)
        runs = rows.split(counts.tolist())
        return torch.cat([F.silu(F.linear(run, experts[i % len(experts)])) for i, run in enumerate(runs)])

    def run_on_owners(self, rows, counts):
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self.group)
        sent, received = (c.view(self.group.size(), -1).sum(1).tolist() for c in (counts, arriving))
        results = self.run_here(AllToAll.apply(rows, sent, received, self.group), arriving)
        return AllToAll.apply(results, received, sent, self.group)


class Layer(nn.Module):
    def __init__(self, mlp, dropout):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(), Attention()
        self.mlp_norm, self.mlp = RMSNorm(), mlp
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class Model(nn.Module):
    """Two layers, of which the second may be an MoE. A pipeline stage removes the parts that it does not own."""

    def __init__(self, args):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        nn.init.normal_(self.embed.weight, std=DIM**-0.5)
        mlps = [MLP(), MoE(args.top_k, "aux-loss" in args.bug) if args.moe else MLP()]
        self.layers = nn.ModuleDict({str(i): Layer(mlp, args.dropout) for i, mlp in enumerate(mlps)})
        self.norm = RMSNorm()
        self.head = nn.Linear(DIM, VOCAB, bias=False)
        if args.tied:
            self.head.weight = self.embed.weight

    def forward(self, x):
        if self.embed is not None:
            x = self.embed(x)
        for layer in self.layers.values():
            x = layer(x)
        return x if self.head is None else self.head(self.norm(x))
