"""OLMo-core: a pipeline stage without gradients all-reduces a CPU tensor, which an NCCL group refuses.

Without a GPU, the group is gloo's for CUDA tensors alone. Like NCCL's, it has no backend for the CPU.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import torch
import torch.distributed as dist
from olmo_core.train.train_module import TransformerPipelineTrainModule

has_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if has_gpu else "cuda:gloo")
frozen = torch.nn.Linear(2, 2, device="cuda" if has_gpu else "meta").requires_grad_(False)
module = object.__new__(TransformerPipelineTrainModule)  # its constructor needs OLMo's own Transformer
module.model_parts, module.pp_group = [frozen], dist.group.WORLD

print("should be 0.0", flush=True)
got = module._clip_grad_norm(1.0).item()
print(f"rank 0: got {got}", flush=True)
raise SystemExit(got != 0)
