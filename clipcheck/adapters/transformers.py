"""Adapts the clip of transformers' `Trainer`, which has a norm of its own for gradients on several meshes."""

import tempfile
from collections.abc import Iterable
from typing import Any

import transformers
from torch import Tensor, nn

from clipcheck.adapters.torch_utils import TorchUtils
from clipcheck.api import Case, Clipper, Context


def _trainer(device: str) -> transformers.Trainer:
    """Return a Trainer around a placeholder, since its clip is given the model. It adopts the rank's process group."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(folder, use_cpu=device == "cpu", report_to="none")
        return transformers.Trainer(nn.Identity(), arguments)


class Transformers(Clipper):
    """Clips with one Trainer for all calls of a case, because it remembers whether the first had several meshes."""

    package = "transformers"
    limits = {**TorchUtils.limits, "zero-max-norm": "a max_grad_norm of 0 is documented to turn clipping off"}
    measures = True
    trainer: transformers.Trainer | None = None

    def unsupported(self, case: Case) -> str | None:
        """Also refuse every norm but L2."""
        if case.norm_type != 2:
            return "TrainingArguments has no norm type: the Trainer clips by the L2 norm"
        return super().unsupported(case)

    def clip(self, parameters: Iterable[Tensor], max_norm: Any, norm_type: Any, context: Context) -> Any:
        """Make the calls that the training loop makes before the optimizer's step, and return the norm."""
        self.trainer = self.trainer or _trainer(context.device)
        model, norm = nn.ParameterList(parameters), None
        if max_norm is not None:
            self.trainer.args.max_grad_norm = max_norm
            norm = self.trainer._clip_grad_norm(model)
        return self.trainer._get_grad_norm(model, grad_norm=norm)
