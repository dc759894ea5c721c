"""The command line of plain.py."""

import argparse
import math
import os

import torch
from plain_layout import axis_sizes
from plain_model import Model

ROWS = 8
LAYOUTS = {
    "ddp": "replicas: DDP, HSDP with --fsdp, HYBRID_SHARD with --fsdp1, or else an all-reduce by hand",
    "fsdp1": "FullyShardedDataParallel",
    "fsdp": "fully_shard",
    "tp": "DTensor tensor parallelism, with sequence-parallel norms",
    "plain-tp": "column- and row-parallel MLPs in plain tensors",
    "pp": "pipeline stages",
    "ep": "data-parallel ranks that split the experts as a DTensor; implies --moe",
    "ep-plain": "the same in plain tensors",
}
SWITCHES = {
    "orig-params": "use_orig_params for --fsdp1",
    "moe": "make the second layer's MLP a mixture of 4 experts",
    "uneven-tokens": "mask a different number of labels in each row",
    "compile": "torch.compile with aot_eager",
    "closure": "run backward and the clip inside optimizer.step",
    "two-optimizers": "one optimizer for the matrices and one for the norms",
    "tied": "share one weight between the embedding and the head",
    "checkpoint": "activation checkpointing of each layer",
    "meta-init": "build on the meta device, and draw weights that depend on the layout",
}
BUGS = {
    "sum-not-mean": "gradients are summed over the data axes",
    "no-accumulation-divide": "the loss is not divided by the number of microbatches",
    "norm-not-in-plan": "the gradient of layers.1.mlp_norm.weight is never summed over tp",
    "input-not-summed": "under --plain-tp, the last MLP never sums the gradient of its input",
    "no-sync": "replicas never reduce their gradients (--ddp without FSDP)",
    "replicas-counted": "the norm counts a parameter that tp replicates once per tp rank",
    "shard-norm": "each rank clips by the norm of its own shards",
    "stage-norm": "the norm is not reduced across stages",
    "logs-local": "the clip is right, but the log has the local value of the DTensor that it returns",
    "token-mean": "each microbatch averages over its own tokens",
    "experts-not-divided": "the experts' gradients are ep times too large",
    "no-unscale": "the clip sees gradients that still carry the loss scale",
    "aux-loss": "each microbatch adds a load-balancing loss over its own tokens",
    "other-data": "every rank reads the first rank's rows",
    "dropout-differs": "the ranks of --plain-tp draw different dropout masks",
    "unseeded-norm": "each rank starts from its own weight in the last norm",
    "frozen": "the learning rate is 0",
}


def positive(text):
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def name_and_factor(text):
    name, factor = text.split("=")
    return name, float(factor)


def conflicts(args):
    """Return the rules that the options break."""
    sizes = axis_sizes(args)
    world = math.prod(sizes.values())
    ep = max(args.ep, args.ep_plain)
    scaler = args.precision == "scaler"
    with torch.device("meta"):
        names = dict(Model(args).named_parameters())
    broken = {
        f"this layout needs {world} ranks": world != int(os.environ.get("WORLD_SIZE", 1)),
        f"the data-parallel ranks times --accumulate must divide {ROWS}": (
            ROWS % (sizes["ddp"] * sizes["dp"] * args.accumulate)
        ),
        "--tp, --plain-tp, --ep and --ep-plain must divide 4": 4 % sizes["tp"] or 4 % ep,
        "--pp is at most 4": args.pp > 4,
        "--tp excludes --plain-tp and --moe": args.tp > 1 and (args.plain_tp > 1 or args.moe),
        "--ep excludes --ep-plain": args.ep > 1 and args.ep_plain > 1,
        "--fsdp shares its ranks with the experts, so their sizes must agree": ep > 1 and args.fsdp not in (1, ep),
        "--fsdp1 combines with no layout but --ddp": args.fsdp1 > 1 and max(args.fsdp, sizes["tp"], args.pp, ep) > 1,
        "--fsdp1 excludes --precision master": args.fsdp1 > 1 and args.precision == "master",
        "--fsdp1 needs --orig-params for --compile, --two-optimizers and --scale-gradient": (
            args.fsdp1 > 1 and not args.orig_params and (args.compile or args.two_optimizers or args.scale_gradient)
        ),
        "--tied excludes --pp and --meta-init": args.tied and (args.pp > 1 or args.meta_init),
        "--schedule 1f1b needs --accumulate of at least --pp": args.schedule == "1f1b" and args.accumulate < args.pp,
        "--precision scaler excludes --closure, --pp, --plain-tp, --ep and --ep-plain": (
            scaler and (args.closure or max(args.pp, args.plain_tp, ep) > 1)
        ),
        "--bug token-mean needs --uneven-tokens": "token-mean" in args.bug and not args.uneven_tokens,
        "--bug no-unscale needs --precision scaler": "no-unscale" in args.bug and not scaler,
        "--bug aux-loss needs --moe and excludes --pp": "aux-loss" in args.bug and (not args.moe or args.pp > 1),
        f"--scale-gradient takes one of {', '.join(names)}": any(name not in names for name, _ in args.scale_gradient),
    }
    return [rule for rule, is_broken in broken.items() if is_broken]


def parse():
    parser = argparse.ArgumentParser(
        description="Train a tiny Llama-style model.",
        epilog="bugs, which do nothing on a layout that lacks their axis:\n"
        + "\n".join(f"  {name:24}{effect}" for name, effect in BUGS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    for name, text in LAYOUTS.items():
        add(f"--{name}", type=positive, default=1, metavar="N", help=text)
    for name, text in SWITCHES.items():
        add(f"--{name}", action="store_true", help=text)
    add("--schedule", choices=["gpipe", "1f1b"], default="gpipe")
    add("--top-k", type=int, choices=[1, 2], default=2, help="experts per token")
    add("--seed", type=int, default=0, help="of the weights, the data and dropout")
    add("--steps", type=int, default=4)
    add("--accumulate", type=positive, default=1, metavar="K", help="microbatches, in a pipeline too")
    add("--optimizer", choices=["sgd", "adamw"], default="adamw")
    add("--precision", choices=["fp32", "fp64", "autocast", "bf16", "mixed", "master", "scaler"], default="fp32")
    add("--loss-scale", type=float, default=1024, help="the scaler's first scale")
    add("--dropout", type=float, default=0, metavar="P")
    add("--clip", choices=["torch", "by-hand", "none"], default="torch")
    add("--max-norm", type=float, default=0.01)
    add("--norm-type", type=float, choices=[1, 2, math.inf], default=2.0)
    add("--bug", choices=BUGS, action="append", default=[], metavar="NAME")
    add("--scale-gradient", type=name_and_factor, action="append", default=[], metavar="NAME=FACTOR")
    add("--crash-at", type=int, metavar="STEP", help="the last rank raises before this step; the first is 0")
    add("--hang-at", type=int, metavar="STEP", help="the last rank sleeps forever before this step")
    args = parser.parse_args()
    args.moe = args.moe or max(args.ep, args.ep_plain) > 1
    if rules := conflicts(args):
        parser.error("; ".join(rules))
    return args
