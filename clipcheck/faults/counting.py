"""Clippers that count the wrong elements, or combine them wrongly."""

from torch import Tensor

from clipcheck.adapters.control import Control
from clipcheck.faults import fault


@fault("inf-root", "constant", "planted/fsdp4/Linf/fp32/basic")
class InfRoot(Control):
    """Takes the 1/p root for the inf norm too, which always gives 1."""

    def root(self, power: Tensor) -> Tensor:
        return power ** (1 / self.p)
