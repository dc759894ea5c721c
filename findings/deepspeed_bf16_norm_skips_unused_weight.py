"""deepspeed: at ZeRO stage 1 in bf16 with fp32 accumulation, a rank skips a weight that only other ranks used.

It leaves that weight's gradient out of its norm and its clip, though the average over ranks is not zero.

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
        self.usual, self.rare = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.zeros_(self.rare.weight)

    def forward(self, x, uses_rare):
        return -(self.usual(x) + self.rare(x) if uses_rare else self.usual(x)).sum()


model, rank = Model(), torch.distributed.get_rank()
config = {
    "train_batch_size": 2,
    "gradient_clipping": 8.0,
    "bf16": {"enabled": True},
    "data_types": {"grad_accum_dtype": "fp32"},
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 1},
}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

engine.backward(engine(torch.tensor([4.0]).bfloat16(), rank == 0))  # the mean gradients are -4 and -2
engine.step()
got, right = float(engine.get_global_grad_norm()), 20**0.5
print(f"rank {rank}: got {got:.4}, should be {right:.4}", flush=True)
torch.distributed.barrier()
os._exit(abs(got - right) > 1e-5)
