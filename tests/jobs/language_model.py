"""A tiny language model and its text, for the jobs that bring their own model to a framework."""

import torch
from torch import nn

VOCABULARY, WIDTH, LENGTH, GLOBAL_BATCH = 48, 20, 12, 8


def feed_forward():
    return nn.Sequential(nn.Linear(WIDTH, 36), nn.GELU(), nn.Linear(36, WIDTH))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.mlp = feed_forward()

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


def rows(steps, seed=0):
    """Return the text of so many steps. Each row has one token more than the model sees."""
    return torch.randint(VOCABULARY, (steps * GLOBAL_BATCH, LENGTH + 1), generator=torch.Generator().manual_seed(seed))


def next_token_loss(model, text):
    return nn.functional.cross_entropy(model(text[:, :-1]).float().flatten(0, 1), text[:, 1:].flatten())
