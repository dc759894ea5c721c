"""Trains a tiny language model with Lightning's Trainer, which clips by `gradient_clip_val`.

With `--devices N`, either run it directly, so that Lightning starts the ranks, or start N ranks with torchrun.
Nothing stands in for CUDA.
"""

import argparse
import tempfile

import pytorch_lightning as pl
import torch
from language_model import GLOBAL_BATCH, LENGTH, VOCABULARY, WIDTH, Block
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

PADDING = -100
BUGS = {
    "token-mean": "each microbatch's loss is a mean over its own tokens, though their numbers differ",
    "not-scaled-back": "the loss is divided by the step's tokens, and then DDP's average divides it again",
}


class LanguageModel(pl.LightningModule):
    def __init__(self, bug):
        super().__init__()
        self.bug = bug
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        return self.head(self.blocks(self.embedding(tokens)))

    def training_step(self, batch, batch_idx):
        tokens, labels, step_tokens = batch
        total = nn.functional.cross_entropy(self(tokens).flatten(0, 1), labels.flatten(), reduction="sum")
        if self.bug == "token-mean":
            return total / (labels != PADDING).sum()
        # Lightning averages over the microbatches and DDP over the ranks, but these terms must add up.
        ranks = 1 if self.bug == "not-scaled-back" else self.trainer.world_size
        return total / step_tokens[0] * ranks * self.trainer.accumulate_grad_batches

    def on_before_optimizer_step(self, optimizer):
        norm = nn.utils.get_total_norm([parameter.grad for parameter in self.parameters()])
        self.print(f"step {self.global_step + 1} grad_norm {norm:.6f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


def padded_rows(steps, seed):
    """Return rows of uneven lengths: the tokens, the labels, and the number of labels in the row's whole step."""
    generator = torch.Generator().manual_seed(seed)
    text = torch.randint(VOCABULARY, (steps * GLOBAL_BATCH, LENGTH + 1), generator=generator)
    lengths = torch.randint(1, LENGTH + 1, (steps * GLOBAL_BATCH,), generator=generator)
    labels = text[:, 1:].masked_fill(torch.arange(LENGTH) >= lengths[:, None], PADDING)
    step_tokens = lengths.view(steps, GLOBAL_BATCH).sum(1).repeat_interleave(GLOBAL_BATCH)
    return TensorDataset(text[:, :-1], labels, step_tokens)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--accumulate", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--max-norm", type=float, default=0.1)
    parser.add_argument("--bug", choices=BUGS, help="; ".join(f"{name}: {text}" for name, text in BUGS.items()))
    options = parser.parse_args()
    microbatch, rest = divmod(GLOBAL_BATCH, options.devices * options.accumulate)
    if rest:
        parser.error(f"--devices times --accumulate must divide the global batch of {GLOBAL_BATCH}")

    pl.seed_everything(options.seed, verbose=False)
    model = LanguageModel(options.bug)
    with tempfile.TemporaryDirectory() as folder:
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=options.devices,
            strategy="ddp" if options.devices > 1 else "auto",
            max_steps=options.steps,
            accumulate_grad_batches=options.accumulate,
            gradient_clip_val=options.max_norm,
            default_root_dir=folder,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
            enable_progress_bar=False,
        )
        rows = padded_rows(options.steps, options.seed)
        sampler = DistributedSampler(rows, options.devices, trainer.global_rank, shuffle=False)
        trainer.fit(model, DataLoader(rows, microbatch, sampler=sampler))


if __name__ == "__main__":
    main()
