"""Trains a small model on one device. Its flags make it behave as awkward jobs do."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=4)
parser.add_argument("--unseeded", action="store_true")
parser.add_argument("--accumulate", type=int, default=1)
parser.add_argument("--warm-up", action="store_true", help="make the optimizer's state with a step of zeros")
parser.add_argument("--clip", choices=["torch", "by-hand", "by-value", "late", "none"], default="torch")
parser.add_argument("--max-norm", type=float, default=0.1)
parser.add_argument("--norm-factor", type=float, default=1.0, help="by which a hand-written norm is wrong")
parser.add_argument("--zero-head", action="store_true", help="start it from zeros, and train it only from step 4")
parser.add_argument("--wrap-later", action="store_true", help="put the model inside another module after step 1")
parser.add_argument("--loss-factor", type=float, default=1.0)
parser.add_argument("--crash-at", type=int)
parser.add_argument("--hang-at", type=int)
parser.add_argument("--pids", type=Path, help="start a child that outlives it, and write both ids here as it hangs")
args = parser.parse_args()


def norm_of(tensors):
    return sum(each.detach().square().sum() for each in tensors).sqrt()


def gradients():
    return [parameter.grad for parameter in model.parameters()]


if not args.unseeded:
    torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(6, 9), torch.nn.Tanh(), torch.nn.Linear(9, 3))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if args.zero_head:
    torch.nn.init.zeros_(model[2].weight)
if args.warm_up:
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimizer.step()
batches = torch.randn(args.steps, 8, 6, generator=torch.Generator().manual_seed(1))
for step, batch in enumerate(batches, 1):
    optimizer.zero_grad()
    for rows in batch.chunk(args.accumulate):
        (model(rows).square().mean() * args.loss_factor).backward()
    if args.clip == "by-hand":
        print(f"norms of the weights and of the sum: {norm_of(model.parameters())}, {norm_of(gradients())}")
    for gradient in gradients():
        gradient.data.div_(args.accumulate)
    if args.zero_head and step < 4:
        model[2].weight.grad.zero_()
    if step == args.crash_at:
        raise RuntimeError("out of cheese")
    if step == args.hang_at:
        if args.pids:
            child = subprocess.Popen([sys.executable, "-c", "import signal; signal.pause()"], start_new_session=True)
            args.pids.with_suffix(".tmp").write_text(f"{os.getpid()} {child.pid}")
            args.pids.with_suffix(".tmp").rename(args.pids)
        while True:
            time.sleep(60)
    if args.clip == "late":
        optimizer.step()
    if args.clip == "by-hand":
        norm = norm_of(gradients()) * args.norm_factor
        for gradient in gradients():
            gradient.data.mul_((args.max_norm / (norm + 1e-6)).clamp(max=1))
        print(f"norm after the clip: {norm_of(gradients())}")
    elif args.clip == "by-value":
        torch.nn.utils.clip_grad_value_(model.parameters(), 0.01)
        norm = norm_of(gradients())
    elif args.clip == "none":
        norm = torch.zeros(())
    else:
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), args.max_norm)
    if args.clip != "late":
        optimizer.step()
    if args.wrap_later and step == 1:
        task = torch.nn.ModuleDict({"net": model})
        task.forward, model = model.forward, task
    print(f"step {step} norm {norm.item()}")
