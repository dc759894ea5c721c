"""AReaL: the clip of its FSDP and Archon engines."""

from clipcheck.capture.clips import Clip

CLIP = Clip("areal.engine.fsdp_utils.grad", "fsdp2_clip_grad_norm")
