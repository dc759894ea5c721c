"""Trains a tiny language model, on one device or under FSDP2 and tensor parallelism.

python examples/train.py
torchrun --nproc-per-node 4 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 examples/train.py --fsdp 2 --tp 2
"""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

VOCAB, DIM, HEAD_DIM, MAX_NORM = 64, 32, 8, 0.25


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.LayerNorm(DIM), nn.LayerNorm(DIM)
        self.qkv, self.out = nn.Linear(DIM, 3 * DIM, bias=False), nn.Linear(DIM, DIM, bias=False)
        self.up, self.down = nn.Linear(DIM, 4 * DIM, bias=False), nn.Linear(4 * DIM, DIM, bias=False)

    def forward(self, x):
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, 3 * HEAD_DIM)).transpose(1, 2).chunk(3, -1)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.mlp_norm(x))))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, DIM)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(DIM, VOCAB, bias=False)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def tp_plan(forget_norm):
    """Split the matrices, and between them the sequence."""
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
    }
    for i in range(2):
        for norm, first, second in [("attention_norm", "qkv", "out"), ("mlp_norm", "up", "down")]:
            plan[f"blocks.{i}.{norm}"] = SequenceParallel()
            plan[f"blocks.{i}.{first}"] = ColwiseParallel(input_layouts=Shard(1))
            plan[f"blocks.{i}.{second}"] = RowwiseParallel(output_layouts=Shard(1))
    if forget_norm:
        del plan["blocks.1.mlp_norm"]  # It still runs, but nothing sums its gradient over tp.
    return plan


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def clip(model):
    """Clip and return the norm. torch's function needs one mesh, and a forgotten norm lies on another."""
    meshes = {}
    for p in model.parameters():
        meshes.setdefault(getattr(p, "device_mesh", None), []).append(p)
    if len(meshes) == 1:
        return whole(nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM))
    norm = torch.stack([whole(nn.utils.get_total_norm([p.grad for p in ps])) for ps in meshes.values()]).norm()
    for ps in meshes.values():
        nn.utils.clip_grads_with_norm_(ps, MAX_NORM, norm)
    return norm


def main():
    parser = argparse.ArgumentParser(description="Train a tiny language model.")
    parser.add_argument("--fsdp", type=int, default=1, help="ranks that split the batch")
    parser.add_argument("--tp", type=int, default=1, help="ranks that split each layer")
    parser.add_argument("--forget-norm", action="store_true", help="a bug: leave one LayerNorm out of the TP plan")
    parser.add_argument("--forget-to-clear", action="store_true", help="a bug: never clear the gradients")
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Model()
    batches = (torch.randint(VOCAB, (10, 8, 1)) + torch.arange(17)) % VOCAB  # Each row counts upwards.
    parallel = args.fsdp * args.tp > 1
    if parallel:
        dist.init_process_group("gloo")
        mesh = init_device_mesh("cpu", (args.fsdp, args.tp), mesh_dim_names=("fsdp", "tp"))
        batches = batches.unflatten(1, (args.fsdp, -1))[:, mesh["fsdp"].get_local_rank()]
    if args.tp > 1:
        parallelize_module(model, mesh["tp"], tp_plan(args.forget_norm))
    if args.fsdp > 1:
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh["fsdp"])

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    for step, batch in enumerate(batches):
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        norm = clip(model)
        optimizer.step()
        if not args.forget_to_clear:
            optimizer.zero_grad()
        loss = loss.detach()
        if parallel:
            dist.all_reduce(loss, dist.ReduceOp.AVG)
        if not parallel or dist.get_rank() == 0:
            print(f"step {step}  loss {loss.item():.4f}  norm {norm.item():.4f}")
    if parallel:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
