"""torchtitan: a pipeline stage without gradients all-reduces a CPU tensor, which an NCCL group refuses.

Without a GPU, the group is gloo's for CUDA tensors alone. Like NCCL's, it has no backend for the CPU.

torchrun --nproc-per-node 1 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torchtitan.distributed.utils import clip_grad_norm_

has_gpu = torch.cuda.is_available()
dist.init_process_group("nccl" if has_gpu else "cuda:gloo")
frozen = torch.nn.Linear(2, 2, device="cuda" if has_gpu else "meta").requires_grad_(False)
stages = DeviceMesh.from_group(dist.group.WORLD, "cuda")

print("should be 0.0", flush=True)
got = clip_grad_norm_(frozen.parameters(), 1.0, 2.0, pp_mesh=stages).item()
print(f"rank 0: got {got}", flush=True)
raise SystemExit(got != 0)
