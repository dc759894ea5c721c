"""Trains a small network with DeepSpeed's engine on the CPU. Each rank draws its own data."""

import argparse
from typing import Any

import deepspeed
import torch
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--offload", action="store_true", help="keep the optimizer on the host, with three microbatches")
parser.add_argument("--own-boundary", action="store_true", help="configure one microbatch, and say which is the last")
parser.add_argument("--muon", action="store_true")
args = parser.parse_args()

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # only inference uses it, and it would be compiled
deepspeed.init_distributed("gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32))
microbatches = 3 if args.offload else 1
config: dict[str, Any] = {
    "train_micro_batch_size_per_gpu": 8,
    "gradient_accumulation_steps": 1 if args.own_boundary else microbatches,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 2 if args.offload else 1, "reduce_bucket_size": 100_000},
    "zero_force_ds_cpu_optimizer": False,
    "zero_allow_untested_optimizer": True,
}
if args.offload:
    config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
if args.muon:
    config["optimizer"] = {"type": "muon", "params": {"lr": 0.02, "torch_adam": True}}
optimizer = None if args.muon else torch.optim.AdamW(model.parameters(), lr=1e-3)
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), optimizer=optimizer, config=config)
torch.manual_seed(1 + torch.distributed.get_rank())
for _ in range(8):
    for index in range(microbatches):
        inputs, targets = torch.randn(2, 8, 32)
        is_last = index == microbatches - 1
        if args.own_boundary:
            engine.set_gradient_accumulation_boundary(is_last)
        loss = nn.functional.mse_loss(engine(inputs), targets)
        engine.backward(loss / microbatches if args.own_boundary else loss)
        if is_last or not args.own_boundary:
            engine.step()
