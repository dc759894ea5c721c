"""Trains a tiny language model under DDP in the actors of a Ray cluster that is already running.

ray_workers.py RANKS [never-summed]. RAY_ADDRESS names the cluster.
"""

import os
import sys
import tempfile

import ray


@ray.remote(num_cpus=1)
class Worker:
    def train(self, rank, ranks, store, bypasses_ddp):
        import torch
        import torch.distributed as dist
        from language_model import GLOBAL_BATCH, LanguageModel, next_token_loss, rows

        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
        torch.manual_seed(0)
        model = torch.nn.parallel.DistributedDataParallel(LanguageModel())
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for text in rows(8).split(GLOBAL_BATCH):
            next_token_loss(model.module if bypasses_ddp else model, text.chunk(ranks)[rank]).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
            optimizer.zero_grad()


ranks = int(sys.argv[1])
variables = {"PYTHONPATH": sys.path[0], "GLOO_SOCKET_IFNAME": os.environ["GLOO_SOCKET_IFNAME"]}
ray.init(os.environ["RAY_ADDRESS"], runtime_env={"env_vars": variables})
with tempfile.TemporaryDirectory() as folder:
    workers = [Worker.remote() for _ in range(ranks)]
    arguments = ranks, f"{folder}/store", "never-summed" in sys.argv
    ray.get([worker.train.remote(rank, *arguments) for rank, worker in enumerate(workers)])
