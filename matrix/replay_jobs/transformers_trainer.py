"""Trains a tiny Llama with the Trainer of transformers, four microbatches a step."""

import argparse
import tempfile

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--rows", type=int, default=128, help="of which a microbatch takes two")
parser.add_argument("--prompts", action="store_true", help="hide a prompt of random length in each row's labels")
parser.add_argument("--own-mean", action="store_true", help="use a model that takes no count of the step's tokens")
args = parser.parse_args()


class WithOwnMean(torch.nn.Module):
    """Averages the loss over its own batch, as most models outside the language models do."""

    def __init__(self, inner: torch.nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, input_ids: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"loss": self.inner(input_ids=input_ids, labels=labels).loss}


torch.manual_seed(0)
ids = torch.randint(101, (args.rows, 16))
labels = ids.masked_fill(torch.arange(16) < torch.randint(1, 15, (args.rows, 1)), -100) if args.prompts else ids
config = LlamaConfig(vocab_size=101, hidden_size=32, intermediate_size=44, num_hidden_layers=2, num_attention_heads=4)
model = WithOwnMean(LlamaForCausalLM(config)) if args.own_mean else LlamaForCausalLM(config)
rows = [{"input_ids": row, "labels": targets} for row, targets in zip(ids, labels, strict=True)]
with tempfile.TemporaryDirectory() as folder:
    settings = TrainingArguments(
        folder,
        use_cpu=True,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=4,
        save_strategy="no",
        report_to="none",
    )
    Trainer(model=model, args=settings, train_dataset=rows).train()
