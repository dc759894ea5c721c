"""deepspeed: on a step that doubles the loss scale, ZeRO divides the gradients by the new scale.

So an update that is not clipped is half of what it should be. Stage 3 also reports half the norm.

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

wrong = False
for stage in (1, 2, 3):
    model = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.zeros_(model.weight)
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 8.0,
        "fp16": {"enabled": True, "initial_scale_power": 8, "loss_scale_window": 2},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 64},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=1.0), config=config)
    while engine.optimizer.loss_scale == 256:
        before = deepspeed.utils.safe_get_full_fp32_param(model.weight).item()
        engine.backward(-engine(torch.ones(1).half()).sum())  # the gradient is -1 on every step
        engine.step()
    update = deepspeed.utils.safe_get_full_fp32_param(model.weight).item() - before
    norm = float(engine.get_global_grad_norm())
    print(f"stage {stage}: got an update of {update} and a norm of {norm}, each should be 1.0", flush=True)
    wrong |= (update, norm) != (1, 1)
os._exit(wrong)
