"""deepspeed: at ZeRO stage 3, `non_reentrant_checkpoint` raises on two layers whose input takes no gradient.

That is the first block after a frozen embedding. torch's own non-reentrant checkpoint works there.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch
from torch import nn

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False))
        for layer in self.block:
            nn.init.eye_(layer.weight)

    def forward(self, x):
        return deepspeed.checkpointing.non_reentrant_checkpoint(self.block, x).sum()


model = Model()
config = {
    "train_batch_size": 1,
    "gradient_clipping": 1.0,
    "zero_optimization": {"stage": 3, "reduce_bucket_size": 64, "stage3_param_persistence_threshold": 0},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)

print("the norm should be 5.657", flush=True)
engine.backward(engine(torch.ones(1, 4)))
engine.step()
got = float(engine.get_global_grad_norm())
print(f"got {got}", flush=True)
os._exit(abs(got - 32**0.5) > 1e-5)
