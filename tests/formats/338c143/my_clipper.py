# my_clipper.py
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

import clipcheck


class MyClipper(clipcheck.Clipper):
    limits = {"plain-shards": "a plain tensor is always whole here"}

    @torch.no_grad()
    def clip(self, parameters, max_norm, norm_type, context):
        live = [p for p in parameters if p.grad is not None]
        stage = context.pp_mesh.get_local_rank() if context.pp_mesh else 0
        counted = [p.grad for p in live if stage not in context.facts[p].tied[1:]]
        wholes = [g.full_tensor() if isinstance(g, DTensor) else g for g in counted]
        norm = torch.nn.utils.get_total_norm(wholes, norm_type).to(context.device, torch.float64)
        if context.pp_mesh:
            norms = [torch.empty_like(norm) for _ in range(context.pp_mesh.size())]
            dist.all_gather(norms, norm, context.pp_mesh.get_group())
            norm = torch.linalg.vector_norm(torch.stack(norms), float(norm_type))
        for g in (p.grad for p in live):
            (g.to_local() if isinstance(g, DTensor) else g).mul_((max_norm / (norm + self.eps)).clamp(max=1))
        return norm
