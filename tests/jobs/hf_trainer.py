"""Trains a tiny Llama with the Trainer of transformers, on rows with uneven token counts.

Runs see the same global batches when ranks * --batch * --accumulate is the same.
"""

import argparse
import os
import tempfile

import torch
import torch.distributed as dist
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

VOCAB, LENGTH, ROWS = 101, 16, 256


def make_rows(seed):
    """Return rows whose labels hide a prompt of random length."""
    generator = torch.Generator().manual_seed(seed)
    tokens = (torch.rand(ROWS, LENGTH, generator=generator) ** 2 * VOCAB).long()  # Low ids are common.
    prompts = torch.randint(1, LENGTH - 1, (ROWS, 1), generator=generator)
    labels = tokens.masked_fill(torch.arange(LENGTH) < prompts, -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=8, help="rows per device and microbatch")
    parser.add_argument("--accumulate", type=int, default=1, help="microbatches per step")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bf16", action="store_true", help="autocast to bf16")
    parser.add_argument("--per-rank-mean", action="store_true", help="each rank averages over its own tokens")
    args = parser.parse_args()

    set_seed(args.seed)
    config = LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=32,
        intermediate_size=44,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=LENGTH,
    )
    model = LlamaForCausalLM(config)
    with tempfile.TemporaryDirectory() as folder:
        settings = TrainingArguments(
            output_dir=folder,
            use_cpu=True,
            ddp_backend="gloo" if "RANK" in os.environ else None,
            seed=args.seed,
            bf16=args.bf16,
            max_steps=args.steps,
            per_device_train_batch_size=args.batch,
            gradient_accumulation_steps=args.accumulate,
            average_tokens_across_devices=not args.per_rank_mean,
            learning_rate=3e-3,
            max_grad_norm=0.25,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        Trainer(model=model, args=settings, train_dataset=make_rows(args.seed)).train()
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
