"""Trains embedding tables with torchrec's fused optimizer, and a dense part with its clipping optimizer."""

import argparse

import torch
import torch.distributed as dist
import torchrec
from torch import nn
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.model_parallel import DistributedModelParallel
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

FEATURES, IDS, WIDTH, CLASSES, GLOBAL_BATCH = ["user", "item"], 64, 32, 5, 8

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--sharding", default="table_wise", choices=["table_wise", "column_wise", "data_parallel"])
parser.add_argument("--clips-all", action="store_true", help="the clipping optimizer wraps the fused one too")
options = parser.parse_args()


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        tables = [torchrec.EmbeddingBagConfig(IDS, WIDTH, name, feature_names=[name]) for name in FEATURES]
        self.bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.top = nn.Sequential(nn.Linear(2 * WIDTH, 24), nn.GELU(), nn.Linear(24, CLASSES))

    def forward(self, features):
        pooled = self.bags(features).to_dict()
        return self.top(torch.cat([pooled[name] for name in FEATURES], 1))


class Sharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        return [options.sharding]


def clipping(optimizer):
    return GradientClippingOptimizer(optimizer, GradientClipping.NORM, 0.1)


dist.init_process_group("gloo")
torch.manual_seed(0)
model = DistributedModelParallel(Recommender(), device=torch.device("cpu"), sharders=[Sharder()])
dense_weights = dict(in_backward_optimizer_filter(model.named_parameters()))
dense = KeyedOptimizerWrapper(dense_weights, lambda weights: torch.optim.SGD(weights, lr=0.1))
if options.clips_all:
    optimizer = clipping(CombinedOptimizer([model.fused_optimizer, dense]))
else:
    optimizer = CombinedOptimizer([model.fused_optimizer, clipping(dense)])

generator = torch.Generator().manual_seed(1)
for _ in range(8):
    ids = torch.randint(IDS, (GLOBAL_BATCH, 2), generator=generator).chunk(dist.get_world_size())[dist.get_rank()]
    features = torchrec.KeyedJaggedTensor(FEATURES, ids.T.flatten(), lengths=torch.ones(ids.numel(), dtype=torch.int32))
    nn.functional.cross_entropy(model(features), ids.sum(1) % CLASSES).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
