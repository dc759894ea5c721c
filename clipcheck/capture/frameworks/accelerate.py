"""Hugging Face Accelerate: its clip."""

from clipcheck.capture.clips import Clip

CLIP = Clip("accelerate.accelerator", "Accelerator.clip_grad_norm_")
