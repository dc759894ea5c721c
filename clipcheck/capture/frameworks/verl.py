"""verl: its clip for FSDP2."""

from clipcheck.capture.clips import Clip

CLIP = Clip("verl.utils.fsdp_utils", "fsdp2_clip_grad_norm_")
