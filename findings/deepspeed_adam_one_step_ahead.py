"""deepspeed: in 16 bits without ZeRO, the engine steps the optimizer once on zero gradients when it is made.

Adam's bias correction is then one step ahead, which shrinks the first updates.

DS_ACCELERATOR=cpu torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 \\
    --local-addr 127.0.0.1 THIS_FILE
"""

import os

import deepspeed
import torch

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # an inference op, slow to compile
deepspeed.init_distributed("gloo")

model = torch.nn.Linear(1, 1, bias=False)
torch.nn.init.zeros_(model.weight)
config = {"train_batch_size": 1, "gradient_clipping": 8.0, "bf16": {"enabled": True}}
engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters(), lr=1.0), config=config)

engine.backward(-engine(torch.ones(1).bfloat16()).sum())
engine.step()
got = model.weight.item()
print(f"got a first update of {got:.3}, should be 1.0", flush=True)
os._exit(got != 1)
