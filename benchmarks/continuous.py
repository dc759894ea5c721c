"""Runs the floor's work as tests of PyTorch's MultiProcContinuousTest.

Importing that class freezes torch's backend flags, so this runs in a process of its own.
"""

import functools
import pickle
import sys
import time
from pathlib import Path

from benchmarks.floor import Loop
from benchmarks.launching import tell
from clipcheck import torch_private

WORKLOAD = Path(sys.argv[1])
_, CASES = pickle.loads(WORKLOAD.read_bytes())
_loop = functools.cache(Loop)


class Clipping(torch_private.continuous_test_class()):  # type: ignore[misc]
    """Has one test for each case, which the loop below adds."""

    world_size = CASES[0].layout.ranks

    @classmethod
    def backend_str(cls) -> str:
        """Return the backend that the ranks use."""
        return "gloo"


for _number in range(len(CASES)):
    setattr(Clipping, f"test_{_number}", lambda self, number=_number: _loop(WORKLOAD).call(number))


def main() -> None:
    """Time each test, and report the times."""
    Clipping.setUpClass()
    seconds = []
    for number in range(len(CASES)):
        start = time.perf_counter()
        outcome = Clipping(f"test_{number}").run()
        seconds.append(time.perf_counter() - start)
        if outcome is not None and not outcome.wasSuccessful():
            raise SystemExit(str(outcome.errors + outcome.failures))
    Clipping.tearDownClass()
    tell(seconds)


if __name__ == "__main__":
    main()
