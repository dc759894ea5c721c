"""NeMo Automodel: its clip."""

from clipcheck.capture.clips import Clip

CLIP = Clip("nemo_automodel.components.training.utils", "clip_grad_norm")
