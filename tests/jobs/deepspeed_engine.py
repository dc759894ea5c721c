"""Trains a tiny language model with DeepSpeed's engine, which clips by `gradient_clipping`.

Start it with torchrun and DS_ACCELERATOR=cpu. With `--no-deepspeed` it is a plain torch loop in one process.
Nothing stands in for CUDA. DeepSpeed's shared-memory all-reduce is switched off, so that it is not compiled.
"""

import argparse

import torch
import torch.distributed as dist
from language_model import GLOBAL_BATCH, WIDTH, LanguageModel, feed_forward, next_token_loss, rows
from torch import nn

LEARNING_RATE = 1e-2
BUGS = {
    "loss-divided-twice": "the script divides the loss by --accumulate, as the engine does too",
    "embedding-averaged-twice": "a hook left from hand-written data parallelism divides the embedding's gradient",
}


class ExpertBlock(nn.Module):
    """DeepSpeed's experts all start as copies of one."""

    def __init__(self, ranks):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.moe = MoE(WIDTH, feed_forward(), num_experts=2, ep_size=ranks, capacity_factor=2.0, use_rts=False)

    def forward(self, hidden):
        return hidden + self.moe(hidden)[0]


class ScalingSGD(torch.optim.SGD):
    """Stands in for the fused LAMB kernel, which needs a GPU: its step is given the gradients and their divisor."""

    def step(self, closure=None, grads=(), scale=1.0, **_):
        for group, gradients in zip(self.param_groups, grads, strict=False):
            for weight, gradient in zip(group["params"], gradients, strict=True):
                weight.data.sub_(gradient.float() / scale, alpha=group["lr"])


def microbatches(options, rank=0, ranks=1):
    """Yield, for each step, this rank's microbatches of a global batch that is the same on every layout."""
    if GLOBAL_BATCH % (ranks * options.accumulate):
        raise SystemExit(f"The ranks times --accumulate must divide the global batch of {GLOBAL_BATCH}.")
    for text in rows(options.steps, options.seed).split(GLOBAL_BATCH):
        yield text.chunk(ranks)[rank].chunk(options.accumulate)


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
    if options.experts:
        model.blocks[1] = ExpertBlock(ranks)
    groups = [{"params": list(model.parameters()), "name": "all"}]
    if options.experts and options.stage:
        groups = deepspeed.moe.utils.split_params_into_different_moe_groups_for_optimizer(groups)
    optimizer = torch.optim.AdamW(groups, lr=LEARNING_RATE)
    if options.offload:  # with DeepSpeed's own CPU Adam, which it compiles on first use
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu", "pin_memory": False}
        optimizer = deepspeed.ops.adam.DeepSpeedCPUAdam(groups, lr=LEARNING_RATE, weight_decay=0.01)
    if options.scaling_optimizer:
        config["bf16"], optimizer = {"enabled": True}, ScalingSGD(groups, lr=0.5)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    if options.scaling_optimizer:
        engine.optimizer.fused_lamb_legacy = True
    reports_norm = options.stage > 0 or options.bf16 or options.scaling_optimizer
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
    parser.add_argument("--offload", action="store_true")
    parser.add_argument("--experts", action="store_true")
    parser.add_argument("--scaling-optimizer", action="store_true")
    parser.add_argument("--no-deepspeed", action="store_true")
    parser.add_argument("--steps", type=int, default=5)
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
