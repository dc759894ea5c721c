"""Runs a script that is written for CUDA and NCCL on simulated GPUs.

torchrun --nproc-per-node 2 -m clipcheck.sim script.py [ARGUMENT ...]
"""

import os
import runpy
import sys
from pathlib import Path

from clipcheck import sim


def main() -> None:
    """Install the simulator, and run the script that the command line names."""
    if len(sys.argv) < 2 or not Path(sys.argv[1]).is_file():
        raise SystemExit(f"clipcheck.sim: name a Python file that exists.\n\n{__doc__}")
    try:
        sim.install(int(os.environ.get("LOCAL_WORLD_SIZE", "1")))
    except sim.Unavailable as error:
        raise SystemExit(f"clipcheck.sim: {error}") from None
    print("clipcheck.sim: the GPUs are simulated. No GPU is used.", file=sys.stderr)
    del sys.argv[0]
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
