"""torch's own clips, which Lightning calls too. FSDP1's shards are in `fsdp1.py`."""

from clipcheck.capture.clips import Clip, ClipRequest, WatchedCall


def _read_fsdp1(call: WatchedCall) -> ClipRequest:
    return call.request()._replace(parameters=list(call.values["self"].parameters()))


CLIPS = (
    Clip("torch.nn.utils", "clip_grad_norm_"),
    Clip("torch.nn.utils", "clip_grads_with_norm_"),
    Clip("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.clip_grad_norm_", _read_fsdp1),
)
NORM_FUNCTION = ("torch.nn.utils", "get_total_norm")
"""A job that calls this shows the type of the norm that it later gives to a clip."""
CLIP_BY_VALUE = ("torch.nn.utils", "clip_grad_value_")
SCALERS = (("torch.amp.grad_scaler", "GradScaler"), ("torch.distributed.fsdp.sharded_grad_scaler", "ShardedGradScaler"))
