"""torchtitan: its clip, which SimpleFSDP uses too."""

from clipcheck.capture.clips import Clip

CLIP = Clip("torchtitan.distributed.utils", "clip_grad_norm_")
