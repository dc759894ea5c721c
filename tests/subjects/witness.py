"""Right functions that note where they ran, in the folder that WITNESS names."""

import json
import os
import time
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from tests.subjects.right import gathering


def clip(parameters, max_norm, norm_type):
    seen = {
        "time": time.monotonic(),
        "pool": os.environ["TORCHELASTIC_RUN_ID"],
        "node": int(os.environ["GROUP_RANK"]),
        "rank": dist.get_rank(),
        "ranks": dist.get_world_size(),
        "backend": str(dist.get_backend()),
        "gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "tf32": torch.backends.cudnn.allow_tf32 or torch.backends.cuda.matmul.allow_tf32,
        "listening": [c.laddr.ip for c in psutil.Process().net_connections("tcp") if c.status == psutil.CONN_LISTEN],
    }
    with Path(os.environ["WITNESS"], f"{os.getpid()}.jsonl").open("a") as file:
        print(json.dumps(seen), file=file)
    return gathering(parameters, max_norm, norm_type)


def then_blocks(parameters, max_norm, norm_type):
    """On the L2 norm, one rank waits in a collective and the other spins."""
    norm = clip(parameters, max_norm, norm_type)
    if norm_type == 2:
        Path(os.environ["WITNESS"], "blocked").touch()
        while dist.get_rank():
            pass
        dist.barrier()
    return norm
