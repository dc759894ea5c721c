"""VeOmni: its clip."""

from clipcheck.capture.clips import Clip

CLIP = Clip("veomni.distributed.clip_grad_norm", "veomni_clip_grad_norm")
