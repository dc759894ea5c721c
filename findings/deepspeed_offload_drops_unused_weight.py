"""deepspeed: offload at ZeRO stages 2 and 3 drops the gradient of a weight that the last microbatch does not use.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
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


wrong = False
for stage in (2, 3):
    model = Model()
    config = {
        "train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 8.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64, "offload_optimizer": {"device": "cpu"}},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)
    for uses_rare in (True, False):  # the mean of the two gradients is -0.5
        engine.backward(engine(torch.ones(1), uses_rare))
        engine.step()
    got = deepspeed.utils.safe_get_full_fp32_param(model.rare.weight).item()
    print(f"stage {stage}: got an update of {got}, should be 0.5", flush=True)
    wrong |= got != 0.5
os._exit(wrong)
