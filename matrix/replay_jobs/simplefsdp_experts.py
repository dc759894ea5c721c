"""Trains one layer of experts under SimpleFSDP, on four ranks. Each pair of ranks splits the experts."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.nn.functional import all_to_all_single
from torch.distributed.tensor import Shard, distribute_tensor
from torchtitan.experiments.simple_fsdp.simple_fsdp import data_parallel

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--divide-factor", type=float, help="the experts' `reduction_divide_factor`")
args = parser.parse_args()

dense_mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("fsdp",))
expert_mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("efsdp", "ep"))


def exchanged(tokens: torch.Tensor) -> torch.Tensor:
    """Send each half of the tokens to one rank of the pair."""
    return all_to_all_single(torch.empty_like(tokens), tokens, group=expert_mesh.get_group("ep"))


class Experts(nn.Module):
    """Four experts, which get the tokens in turn."""

    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(torch.randn(4, 16, 16) / 4, expert_mesh["ep"], [Shard(0)]))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        by_expert = exchanged(tokens).view(2, 2, -1, 16)
        return exchanged((by_expert @ self.weight.to_local()).tanh().view(-1, 16))  # type: ignore[attr-defined]


torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 16), Experts(), nn.Linear(16, 16))
data_parallel(model[1], expert_mesh["efsdp"], "fully_shard", reduction_divide_factor=args.divide_factor)
for layer in (model[0], model[2]):
    data_parallel(layer, dense_mesh, "fully_shard")
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, foreach=False)
torch.manual_seed(1 + dist.get_rank())
for _ in range(8):
    inputs, targets = torch.randn(2, 32, 16)
    nn.functional.mse_loss(model(inputs), targets).backward()
    optimizer.step()
    optimizer.zero_grad()
