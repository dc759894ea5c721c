"""deepspeed: ZeRO reduces buffers of different sizes if one rank uses a weight and another does not.

`ignore_unused_parameters` is on by default, and stage 0 averages the same gradients rightly.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare = torch.nn.Linear(8, 1, bias=False), torch.nn.Linear(8, 1, bias=False)
        torch.nn.init.zeros_(self.rare.weight)

    def forward(self, x, uses_rare):
        return -(self.usual(x) + self.rare(x) if uses_rare else self.usual(x)).sum()


model, rank = Model(), torch.distributed.get_rank()
config = {
    "train_batch_size": 2,
    "gradient_clipping": 8.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1, "reduce_bucket_size": 64},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

print(f"rank {rank}: the update should be 0.5", flush=True)
engine.backward(engine(torch.ones(8), rank == 0))
engine.step()
got = model.rare.weight.mean().item()
print(f"rank {rank}: got {got}", flush=True)
os._exit(got != 0.5)
