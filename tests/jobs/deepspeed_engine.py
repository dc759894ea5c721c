"""Trains a tiny language model with DeepSpeed's engine, which clips by `gradient_clipping`.

Start it with torchrun and DS_ACCELERATOR=cpu. With `--no-deepspeed` it is a plain torch loop in one process.
Nothing stands in for CUDA. DeepSpeed's shared-memory all-reduce is switched off, so that nothing is compiled.
"""

import argparse

import torch
import torch.distributed as dist
from torch import nn

VOCABULARY, WIDTH, LENGTH, GLOBAL_BATCH = 48, 20, 12, 8
LEARNING_RATE = 1e-2
BUGS = {
    "loss-divided-twice": "the script divides the loss by --accumulate, as the engine does too",
    "embedding-averaged-twice": "a hook left from hand-written data parallelism divides the embedding's gradient",
}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 36), nn.GELU(), nn.Linear(36, WIDTH))

    def forward(self, hidden):
        return hidden + self.mlp(self.norm(hidden))


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        nn.init.normal_(self.embedding.weight, std=0.3)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))


def microbatches(options, rank=0, ranks=1):
    """Yield, for each step, this rank's microbatches of a global batch that is the same on every layout."""
    if GLOBAL_BATCH % (ranks * options.accumulate):
        raise SystemExit(f"The ranks times --accumulate must divide the global batch of {GLOBAL_BATCH}.")
    generator = torch.Generator().manual_seed(options.seed)
    for _ in range(options.steps):
        text = torch.randint(VOCABULARY, (GLOBAL_BATCH, LENGTH + 1), generator=generator)
        yield text.chunk(ranks)[rank].chunk(options.accumulate)


def next_token_loss(model, text):
    return nn.functional.cross_entropy(model(text[:, :-1]).float().flatten(0, 1), text[:, 1:].flatten())


def train_with_torch(model, options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    for step, texts in enumerate(microbatches(options), 1):
        for text in texts:
            (next_token_loss(model, text) / options.accumulate).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), options.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} grad_norm {norm:.6f}")


def train_with_deepspeed(model, options):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    deepspeed.init_distributed("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    if options.bug == "embedding-averaged-twice":
        model.embedding.weight.register_hook(lambda grad: grad / ranks)
    config = {
        "train_batch_size": GLOBAL_BATCH,
        "gradient_accumulation_steps": options.accumulate,
        "gradient_clipping": options.max_norm,
        "bf16": {"enabled": options.bf16},
        "zero_optimization": {"stage": options.stage, "reduce_bucket_size": 2048, "allgather_bucket_size": 2048},
    }
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    reports_norm = options.stage > 0 or options.bf16
    for step, texts in enumerate(microbatches(options, rank, ranks), 1):
        for text in texts:
            loss = next_token_loss(engine, text)
            if options.bug == "loss-divided-twice":
                loss = loss / options.accumulate
            engine.backward(loss)
            if not reports_norm and engine.is_gradient_accumulation_boundary():
                norm = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).norm()
            engine.step()
        if reports_norm:
            norm = engine.get_global_grad_norm()
        if rank == 0:
            print(f"step {step} grad_norm {norm:.6f}")
    dist.barrier()  # a rank that exits straight after a collective can abort in gloo's thread
    dist.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stage", type=int, choices=range(4), default=0)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--no-deepspeed", action="store_true")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-norm", type=float, default=0.1)
    parser.add_argument("--bug", choices=BUGS, help="; ".join(f"{name}: {text}" for name, text in BUGS.items()))
    options = parser.parse_args()
    if options.no_deepspeed and (options.stage or options.bf16 or options.bug):
        parser.error("--no-deepspeed takes none of --stage, --bf16 and --bug")

    torch.manual_seed(options.seed)
    train = train_with_torch if options.no_deepspeed else train_with_deepspeed
    train(LanguageModel(), options)


if __name__ == "__main__":
    main()
