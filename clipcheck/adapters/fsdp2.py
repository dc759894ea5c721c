"""torch's `fully_shard` with `set_gradient_divide_factor` on every expert layout, as its users call it."""

from clipcheck import Case
from clipcheck.fixtures.trained.trainer import TorchTrainer


class DivideFactor(TorchTrainer):
    package = "torch"

    def unsupported(self, case: Case) -> str | None:
        return None if "experts" in case.features else "without experts, this is the step that control is run in"

    def expert_divide(self) -> str:
        return self.case.method.expert_divide
