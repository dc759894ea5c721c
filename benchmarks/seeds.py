"""Measures how near right jobs come to the bound of a comparison, over many seeds of a small Llama.

python -m benchmarks.seeds [--seeds 20] [--script plain|transformers]
"""

import argparse
import os
import sys
import tempfile

import clipcheck
from benchmarks.launching import LOOPBACK, ROOT, VARIABLES

JOBS = {
    "plain": ("plain.py", 4, ["--fsdp=2", "--tp=2"], ["--precision=mixed"]),
    "transformers": ("hf_trainer.py", 2, ["--batch=2", "--accumulate=2"], ["--bf16"]),
}
"""Each is a script, the ranks and arguments of its layout, and its arguments for bf16."""


def main() -> None:
    """Print a row for each script and precision."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--script", choices=JOBS, action="append")
    options = parser.parse_args()
    os.environ.update(VARIABLES)
    print("| script | precision | passed | largest error | its bound |")
    for name in options.script or JOBS:
        script, ranks, layout, in_bf16 = JOBS[name]
        launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *LOOPBACK]
        for precision, more in (("fp32", []), ("bf16", in_bf16)):
            passed, errors = 0, []
            for seed in range(options.seeds):
                words = [str(ROOT / "tests/jobs" / script), f"--seed={seed}", *more]
                runs = {"one": [sys.executable, *words], "many": [sys.executable, *launcher, *words, *layout]}
                with tempfile.TemporaryDirectory() as folder:
                    result = clipcheck.parity(runs, measure=False, report_dir=folder)
                check = result.results[-1].check("synced")
                passed += result.ok
                errors.append((check.error or 0.0, check.bound or 0.0))
            error, bound = max(errors)
            print(f"| {name} | {precision} | {passed} of {options.seeds} | {error:.2g} | {bound:.2g} |", flush=True)


if __name__ == "__main__":
    main()
