"""OLMo-core: the clips of its train modules, without and with a pipeline."""

from clipcheck.capture.clips import Clip

_PACKAGE = "olmo_core.train.train_module.transformer"
CLIP = Clip(f"{_PACKAGE}.train_module", "TransformerTrainModule._clip_grad_norm")
PIPELINE_CLIP = Clip(f"{_PACKAGE}.pipeline_train_module", "TransformerPipelineTrainModule._clip_grad_norm")
