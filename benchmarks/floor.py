"""Measures the least that a case can cost: live ranks under torchrun build the gradients and call the function.

The values are drawn before the clock starts, and nothing is read back or checked.
"""

import os
import pickle
import sys
import time
from pathlib import Path

import torch.distributed as dist

from benchmarks.launching import tell
from clipcheck import subjects
from clipcheck.fixtures import meshes
from clipcheck.fixtures.planted.cases import PlantedCase
from clipcheck.fixtures.planted.job import Input, call_arguments
from clipcheck.fixtures.planted.plan import plan_of
from clipcheck.fixtures.planted.stage import PlantedStage
from clipcheck.fixtures.planted.values import plant


class Loop:
    """Holds the pickled cases, with this rank's gradient values drawn in advance."""

    def __init__(self, workload: Path) -> None:
        self._subject, self.cases = pickle.loads(workload.read_bytes())
        self._inputs = [self._own_inputs(case) for case in self.cases]

    @staticmethod
    def _own_inputs(case: PlantedCase) -> list[Input]:
        plan, rank = plan_of(case), dist.get_rank()
        meshes.build("cpu", plan.meshes)
        return [plant(case, draw, 0).inputs[rank] for draw in case.recipe.draws]

    def call(self, number: int) -> None:
        """Build the gradients of one case, and call the clipper on them."""
        case, inputs = self.cases[number], self._inputs[number]
        stage = PlantedStage(case, "cpu", inputs[0].gradients)
        context = meshes.context(case.layout, case.arrangement, "cpu", stage.facts())
        clipper = subjects.load(self._subject).make()
        for given in inputs:
            stage.plant(given, in_place=False)
            clipper.clip(stage.parameters, *call_arguments(case, given), context, **dict(case.recipe.keywords))


def main() -> None:
    """Time each case, and report rank 0's times."""
    dist.init_process_group("gloo")
    loop, seconds = Loop(Path(sys.argv[1])), []
    for number in range(len(loop.cases)):
        start = time.perf_counter()
        loop.call(number)
        seconds.append(time.perf_counter() - start)
    if not dist.get_rank():
        tell(seconds)
    dist.barrier()
    os._exit(0)  # gloo can abort while the interpreter shuts down


if __name__ == "__main__":
    main()
