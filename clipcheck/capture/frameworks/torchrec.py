"""torchrec: the clip of its optimizer wrapper, and its sharded embedding tables."""

import dataclasses
import math
from typing import Any

from torch import Tensor, nn

from clipcheck.capture import positions
from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall
from clipcheck.capture.heap import is_a
from clipcheck.capture.holders import TableHolder
from clipcheck.capture.tensors import dtype_name
from clipcheck.core.geometry import box_shape
from clipcheck.core.pieces import Piece


def _read(call: WatchedCall) -> ClipRequest:
    optimizer = call.values["self"]
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return ClipRequest(parameters, optimizer._max_gradient, optimizer._norm_type)


CLIP = Clip("torchrec.optim.clipping", "GradientClippingOptimizer.clip_grad_norm_", _read)


def fused_tables(model: nn.Module) -> dict[str, Any]:
    """Return the ShardedTensor of each table that has no gradient, by the name of the parameter that stands for it."""
    tables: dict[str, Any] = {}
    for prefix, module in nn.Module.named_modules(model):
        sharded = vars(module).get("_model_parallel_name_to_sharded_tensor", {})
        for kind in ("embedding_bags", "embeddings") if sharded else ():
            tables |= {f"{prefix}.{kind}.{name}.weight".lstrip("."): table for name, table in sharded.items()}
    return tables


def table_holder(whole: Piece, parameter: Tensor, table: Any) -> TableHolder | None:
    """Return this rank's part of a table, or None if it has none, or shards that form no box."""
    shards = sorted(table.local_shards(), key=lambda shard: shard.metadata.shard_offsets)
    spans = []
    for shard in shards:
        places = zip(shard.metadata.shard_offsets, shard.metadata.shard_sizes, strict=True)
        spans.append([(start, start + size) for start, size in places])
    box = tuple(tuple(dict.fromkeys(of_dim)) for of_dim in zip(*spans, strict=True))
    size = sum(shard.tensor.numel() for shard in shards)
    if not size or min(map(len, box)) > 1 or size != math.prod(box_shape(box)):
        return None
    dtype = dtype_name(shards[0].tensor)
    piece = dataclasses.replace(whole, dtype=dtype, runs=box, span=(0, size), mesh=positions.STAGE)
    tensors = [shard.tensor.detach() for shard in shards]
    return TableHolder(parameter, {piece: None}, find_gradient=lambda: None, shards=tensors, dim=int(len(box[1]) > 1))


def jagged_ids(given: Any) -> Tensor | None:
    """Return all the ids in a KeyedJaggedTensor, and None for anything else."""
    return given.values() if is_a(given, "KeyedJaggedTensor") else None
