"""d9d: its clip."""

from clipcheck.capture.clips import Clip

CLIP = Clip("d9d.internals.grad_norm", "clip_grad_norm_distributed_")
