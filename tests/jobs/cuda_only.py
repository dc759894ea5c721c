"""Trains a tiny language model as scripts for GPUs do: under NCCL and autocast, with dropout and a seed for each rank.

Nothing in it makes two layouts comparable, and it does not run without CUDA.
"""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
import triton.language as tl
from flash_attn import flash_attn_func
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

VOCABULARY, WIDTH, LENGTH, PADDING, IGNORED = 61, 32, 12, 60, -100
BUGS = {
    "no-sync": "the ranks never reduce their gradients",
    "divided-twice": "the loss is divided by the number of ranks, as DDP does too",
    "negated-later": "from step 2 on, mlp.0.weight's gradient has the wrong sign. In step 3, the head's is doubled",
    "per-rank-mean": "each rank averages over its own tokens",
    "uninitialised": "the head is moved with to_empty, and never initialised",
}


@triton.jit
def add_one(pointer, SIZE: tl.constexpr):
    tl.store(pointer, tl.load(pointer) + 1)


class Model(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.kernel = kernel
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.attention = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 48), nn.GELU(), nn.Linear(48, WIDTH), nn.Dropout(0.2))
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        heads = self.attention(hidden).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.kernel == "flash_attn":
            flash_attn_func(*heads)
        if self.kernel == "triton":
            add_one[(triton.cdiv(WIDTH, 16),)](hidden, 16)
        attended = F.scaled_dot_product_attention(*heads, dropout_p=0.1, is_causal=True)
        hidden = hidden + attended.transpose(1, 2).flatten(2)
        return self.head(hidden + self.mlp(hidden))


def padded(texts):
    """Return the tokens and labels of texts, which are padded to the longest."""
    tokens = nn.utils.rnn.pad_sequence([text[:-1] for text in texts], True, PADDING)
    return {"tokens": tokens, "labels": nn.utils.rnn.pad_sequence([text[1:] for text in texts], True, IGNORED)}


def random_texts(count, is_uneven, generator=None):
    lengths = torch.randint(3, LENGTH + 1, (count,), generator=generator) if is_uneven else [LENGTH] * count
    return [torch.randint(1, PADDING, (int(length) + 1,), generator=generator) for length in lengths]


def batches(options, rank, ranks):
    if options.loader:
        texts = random_texts(200, options.uneven, torch.Generator().manual_seed(0))
        sampler = DistributedSampler(texts, ranks, rank, seed=ranks)
        yield from DataLoader(texts, options.batch, sampler=sampler, collate_fn=padded, pin_memory=True)
    while True:
        yield padded(random_texts(options.batch, options.uneven))


def loss_of(logits, labels, options, ranks):
    if not options.uneven or options.bug == "per-rank-mean":
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=options.reduction)
    count = (labels != IGNORED).sum()
    if ranks > 1:
        dist.all_reduce(count)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") * ranks / count


def save(model, folder):
    """Keep the last two checkpoints."""
    if (folder / "last.pt").exists():
        (folder / "last.pt").replace(folder / "previous.pt")
    torch.save(model.state_dict(), folder / "last.pt")


def train(rank, ranks, options):
    torch.cuda.set_device(rank)
    if ranks > 1:
        dist.init_process_group("nccl", options.rendezvous, rank=rank, world_size=ranks)
    torch.manual_seed(100 * ranks + rank)
    model = Model(options.kernel).to(f"cuda:{rank}")
    if options.bug == "uninitialised":
        model.head.to_empty(device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
    scaler = torch.amp.GradScaler(enabled=options.dtype == "float16", init_scale=2.0**19)
    wrapped = torch.compile(model)
    if ranks > 1:
        wrapped = nn.parallel.DistributedDataParallel(wrapped, device_ids=[rank], find_unused_parameters=True)
    data = batches(options, rank, ranks)
    for step in range(1, options.steps + 1):
        for _ in range(options.accumulate):
            batch = {key: value.cuda(non_blocking=True) for key, value in next(data).items()}
            with wrapped.no_sync() if options.bug == "no-sync" else contextlib.nullcontext():
                with torch.autocast("cuda", getattr(torch, options.dtype), enabled=options.dtype != "float32"):
                    loss = loss_of(wrapped(batch["tokens"]), batch["labels"], options, ranks) / options.accumulate
                scaler.scale(loss / ranks if options.bug == "divided-twice" else loss).backward()
        if options.bug == "negated-later" and step > 1:
            model.mlp[0].weight.grad.neg_()
            model.head.weight.grad.mul_(step - 1)
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {step} loss {loss.item():.4f} memory {torch.cuda.max_memory_allocated()}")
        if options.save and rank == 0:
            save(model, options.save)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=4, help="texts for each rank and microbatch")
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--reduction", choices=["mean", "sum"], default="mean")
    parser.add_argument("--loader", action="store_true", help="take the texts from a shuffled DataLoader")
    parser.add_argument("--uneven", action="store_true", help="pad texts of uneven lengths, and count their tokens")
    parser.add_argument("--save", type=Path, help="write a checkpoint into this folder after each step")
    parser.add_argument("--kernel", choices=["triton", "flash_attn"], help="call a kernel of this library")
    parser.add_argument("--spawn", metavar="FILE", help="start a rank for each GPU, and let them meet in this file")
    parser.add_argument("--least-gpus", type=int, default=0, help="quit without an error if there are fewer")
    parser.add_argument("--bug", choices=BUGS, help="; ".join(f"{name}: {text}" for name, text in BUGS.items()))
    options = parser.parse_args()
    if torch.cuda.device_count() < options.least_gpus:
        print(f"This needs {options.least_gpus} GPUs.")
        sys.exit()
    options.rendezvous = options.spawn and f"file://{options.spawn}.{os.getpid()}"
    if options.spawn:
        torch.multiprocessing.spawn(train, (torch.cuda.device_count(), options), torch.cuda.device_count())
    else:
        train(int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1)), options)


if __name__ == "__main__":
    main()
