# my_function.py
import torch
from torch.distributed.tensor import DTensor


@torch.no_grad()
def my_clip(parameters, max_norm, norm_type):
    grads = [p.grad for p in parameters if p.grad is not None]
    wholes = [g.full_tensor() if isinstance(g, DTensor) else g for g in grads]
    norm = torch.nn.utils.get_total_norm(wholes, norm_type)
    for g in grads:
        (g.to_local() if isinstance(g, DTensor) else g).mul_((max_norm / (norm + 1e-6)).clamp(max=1))
    return norm
