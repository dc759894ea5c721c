"""deepspeed: a weight that a step does not use is given the gradient of the step before.

That happens at ZeRO stage 3, and with optimizer offload at every stage.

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
for stage, offload in ((1, "cpu"), (2, "cpu"), (3, "cpu"), (3, "none")):
    model = Model()
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 8.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64, "offload_optimizer": {"device": offload}},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)
    for uses_rare in (True, False):  # only the first step moves the rare weight, by 1
        engine.backward(engine(torch.ones(1), uses_rare))
        engine.step()
    got = deepspeed.utils.safe_get_full_fp32_param(model.rare.weight).item()
    print(f"stage {stage}, offload to {offload}: got a weight of {got}, should be 1.0", flush=True)
    wrong |= got != 1
os._exit(wrong)
