"""AReaL: the Archon engine shards over dp × cp, and sums the norm over dp alone.

The engine is made without a model or an optimizer, and given a layer that is sharded on the mesh that its models use.

torchrun --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 THIS_FILE
"""

import os
from unittest import mock

import torch
import torch.distributed as dist
from areal.api import ParallelStrategy
from areal.api.cli_args import OptimizerConfig, TrainEngineConfig
from areal.experimental.engine.archon_engine import ArchonEngine
from torch.distributed.fsdp import fully_shard

engine = object.__new__(ArchonEngine)
engine.config, engine.optimizer_config = TrainEngineConfig(), OptimizerConfig()
engine.optimizer, engine.lr_scheduler = mock.Mock(), mock.MagicMock()
engine.create_process_group(ParallelStrategy(context_parallel_size=2))
mesh = engine.parallel_dims.get_mesh("dp_shard_cp")
layer = fully_shard(torch.nn.Linear(1, 2, bias=False), mesh=mesh)
engine.model_parts = [layer]
(layer(torch.ones(1, device=mesh.device_type)) @ torch.tensor([3.0, 4.0], device=mesh.device_type)).backward()

got = engine.optimizer_step()["grad_norm"]
print(f"rank {dist.get_rank()}: got {got}, should be 5.0", flush=True)
dist.barrier()
os._exit(got != 5)
