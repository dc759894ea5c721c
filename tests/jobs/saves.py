"""Trains a small model, and saves it slowly into the current folder, as a large one is saved."""

import argparse
import os
import signal
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--save-at", type=int, default=0)
parser.add_argument("--in-background", action="store_true")
parser.add_argument("--optimizers", type=int, default=1, help="0 updates the weights by hand")
args = parser.parse_args()


def save(step):
    with Path("last.pt").open("w") as file:
        file.write("step ")
        file.flush()
        time.sleep(3)
        file.write(str(step))


signal.signal(signal.SIGTERM, lambda *_: Path("last.pt").write_text("the handler ran"))
torch.manual_seed(0)
net = model = torch.nn.Linear(4, 4)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
    net = torch.nn.parallel.DistributedDataParallel(model)
groups = [[], [model.parameters()], [[model.weight], [model.bias]]][args.optimizers]
optimizers = [torch.optim.SGD(group, lr=0.1) for group in groups]
with Path(f"loss-{rank}.csv").open("w") as log:
    for step in range(1, 1000):
        net(torch.randn(8, 4).chunk(ranks)[rank]).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for optimizer in optimizers:
            optimizer.step()
        for parameter in () if optimizers else model.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()
        print(step, file=log)
        if rank == 0 and step == args.save_at:
            saver = threading.Thread(target=save, args=[step], daemon=True)
            saver.start()
            saver.join(0.2 if args.in_background else None)
Path("last.pt").write_text("trained to the end")
