"""The time and memory of an audit on rank 0 of 2, for a model and for ten times its parameters. Linux only.

python -m benchmarks.audit
"""

import os
import re
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks import launching

MODELS = [(40, 512), (400, 512), (40, 1620)]
"""Layers and width: a model, then ten times the tensors, then tensors ten times as large."""


def memory(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def on_a_rank(layers: int, width: int) -> None:
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import clipcheck

    mesh = dist.init_device_mesh("cpu", (2,), mesh_dim_names=("fsdp",))

    def model_of(layers: int, width: int) -> Any:
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        for layer in model:
            fully_shard(layer, mesh=mesh)
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * 3
        return model

    clipcheck.audit(model_of(1, 8), "fault:always-squares", norm_type=1)  # imports are not the audit's cost
    model, cells = model_of(layers, width), []
    own = sum(2 * parameter.to_local().nbytes for parameter in model.parameters())
    for clip, passes in (("torch", True), ("fault:always-squares", False)):
        Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
        before, start = memory("VmRSS"), time.perf_counter()
        assert clipcheck.audit(model, clip, norm_type=2 if passes else 1).ok == passes
        cells += [f"{time.perf_counter() - start:.1f} s", f"{(memory('VmHWM') - before) / 2**20:.0f} MiB"]
    if not dist.get_rank():
        count = sum(parameter.numel() for parameter in model.parameters())
        launching.tell([f"{count / 1e6:.1f} M", str(2 * layers), f"{own / 2**20:.0f} MiB", *cells])
    dist.barrier()
    os._exit(0)


def main() -> None:
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"  # freed memory goes back, so that the peak is the audit's own
    print("| parameters | tensors | own weights and gradients | a pass | memory | with diagnosis | memory |")
    for sizes in MODELS:
        print("|", " | ".join(launching.torchrun(2, "benchmarks.audit", *map(str, sizes))), "|", flush=True)


if __name__ == "__main__":
    if "RANK" in os.environ:
        on_a_rank(*map(int, sys.argv[1:]))
    else:
        main()
