"""Trains a tiny language model with an Accelerator, which accumulates, and scales the loss in fp16."""

import argparse

import torch
from accelerate import Accelerator
from language_model import GLOBAL_BATCH, LanguageModel, next_token_loss, rows
from torch.utils.data import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--precision", default="no", choices=["no", "bf16", "fp16"])
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()

accelerator = Accelerator(mixed_precision=options.precision, gradient_accumulation_steps=options.accumulate)
torch.manual_seed(0)
model = LanguageModel()
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2, fused=True)
loader = DataLoader(rows(20), GLOBAL_BATCH // (accelerator.num_processes * options.accumulate))
model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
for text in loader:
    with accelerator.accumulate(model):
        accelerator.backward(next_token_loss(model, text))
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
accelerator.end_training()
