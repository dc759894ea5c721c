"""deepspeed: in fp16 without ZeRO, `step` divides by a loss scale that `backward` never applied.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator

get_accelerator().is_fp16_supported = lambda: True  # its own answer depends on the processor
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 1, "gradient_clipping": 8.0, "fp16": {"enabled": True, "initial_scale_power": 8}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)

engine.backward(-engine(torch.ones(1).half()).sum())  # the gradient is -1, so the weight must move by 1
engine.step()
got = model.weight.item()
print(f"got an update of {got}, should be 1.0", flush=True)
os._exit(got != 1)
