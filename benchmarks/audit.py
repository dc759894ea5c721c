"""Measures the time and memory of an audit, and its cost as a multiple of the clip that it audits. Linux only.

python -m benchmarks.audit [--device cuda]
"""

import argparse
import os
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import launching


class Model(NamedTuple):
    """A stack of square linear layers. Every rank holds it whole, unless it is sharded with `fully_shard`."""

    ranks: int
    layers: int
    width: int
    is_sharded: bool = False
    dtype: str = "float32"


MODELS = [
    Model(1, 48, 1024),
    Model(1, 48, 1024, dtype="bfloat16"),
    Model(2, 48, 1024),
    Model(2, 40, 512, is_sharded=True),
    Model(2, 400, 512, is_sharded=True),
    Model(2, 40, 1620, is_sharded=True),
]
"""Three of 50 M parameters. Then a sharded model, ten times its tensors, and tensors ten times as large."""
REPEATS = 5
MIB = 2**20


def resident(field: str) -> int:
    """Return one of this process's memory figures, in bytes."""
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure_on_a_rank(spec: Model, device: str) -> None:
    """Hand rank 0's row of the table to the process that started the ranks."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    import clipcheck
    from clipcheck.torch_private import local

    mesh = dist.init_device_mesh(device, (spec.ranks,), mesh_dim_names=("fsdp",))

    def build(layers: int, width: int) -> Any:
        torch.manual_seed(0)
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width) for _ in range(layers)))
        model.to(device, getattr(torch, spec.dtype))
        if spec.is_sharded:
            for layer in model:
                fully_shard(layer, mesh=mesh)
        for parameter in model.parameters():
            parameter.grad = parameter.detach() * 3
        return model

    def seconds(work: Callable[[], object]) -> float:
        """A GPU is timed by the clock. On the CPU, the process's own time leaves out other work on the machine."""
        clock = time.process_time if device == "cpu" else time.perf_counter
        torch.get_device_module(device).synchronize()
        start = clock()
        work()
        torch.get_device_module(device).synchronize()
        return clock() - start

    def audit(clip: Any, norm_type: int, status: str) -> None:
        result = clipcheck.audit(model, clip, norm_type=norm_type)
        assert result.status == status, str(result)

    clip = torch.nn.utils.clip_grad_norm_
    model = build(1, 128)
    audit("fault:always-squares", 1, "fail")  # imports are not the audit's cost
    model = build(spec.layers, spec.width)

    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    on_host, on_device = resident("VmRSS"), "-"
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    audit(clip, 2, "pass")
    on_host = resident("VmHWM") - on_host
    if device == "cuda":
        on_device = f"{(torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()) / MIB:.0f} MiB"

    clips, passes = [], []
    for _ in range(REPEATS):
        passes.append(seconds(lambda: audit(clip, 2, "pass")))
        clips.append(seconds(lambda: clip(model.parameters(), 1.0)))
        for parameter in model.parameters():
            parameter.grad.copy_(parameter.detach() * 3)
    failure = seconds(lambda: audit("fault:always-squares", 1, "fail"))

    if dist.get_rank() == 0:
        count = sum(parameter.numel() for parameter in model.parameters())
        own = sum(2 * local(parameter).nbytes for parameter in model.parameters())
        one_clip, one_pass = statistics.median(clips), statistics.median(passes)
        ranks = f"{spec.ranks}, sharded" if spec.is_sharded else str(spec.ranks)
        size = [f"{count / 1e6:.1f} M {spec.dtype}", str(2 * spec.layers), ranks]
        times = [f"{one_clip * 1e3:.1f} ms", f"{one_pass:.2f} s", f"{one_pass / one_clip:.1f}", f"{failure:.1f} s"]
        launching.tell([*size, *times, f"{own / MIB:.0f} MiB", f"{on_host / MIB:.0f} MiB", on_device])
    dist.barrier()
    os._exit(0)


def main() -> None:
    """Print the table or, in a rank, measure one row of it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--row", type=int, choices=range(len(MODELS)), help="measure only this row")
    options = parser.parse_args()
    if "RANK" in os.environ:
        measure_on_a_rank(MODELS[options.row], options.device)
        return
    import torch

    print(
        "| parameters | tensors | ranks | the clip | a pass | ÷ the clip | a failure, diagnosed "
        "| own weights and gradients | host memory | GPU memory |"
    )
    for row in range(len(MODELS)) if options.row is None else [options.row]:
        ranks = MODELS[row].ranks
        if options.device == "cuda" and torch.cuda.device_count() < ranks:
            print(f"Row {row} is left out: it needs {ranks} GPUs, and there are {torch.cuda.device_count()}.")
            continue
        cells = launching.torchrun(ranks, "benchmarks.audit", f"--device={options.device}", f"--row={row}")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
